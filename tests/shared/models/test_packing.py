"""Packing divides its work among threads and ranks, and that changes no bit."""

import threading
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from baton.shared.models import packing
from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from tests.support.packed import load, tensors_in
from tests.support.quantizers import ascend, compressed_tensors, fp8, quantize_checkpoint
from tests.support.tiny import make_tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"vocab_size": 300, "num_hidden_layers": 2, "n_routed_experts": 8, "n_group": 2}
    return make_tiny("deepseek_v3", tmp_path_factory.mktemp("small"), topk_group=2, **sizes)


@pytest.fixture(scope="module", params=[fp8, compressed_tensors, ascend])
def quantized(request, small, tmp_path_factory):
    return quantize_checkpoint(small, request.param, tmp_path_factory.mktemp("quantized"))[0]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_pieces_and_threads_change_no_byte(quantized, cache, monkeypatch, kernels):
    packed = []
    for threads, values in ((1, 1 << 40), (3, 1)):
        monkeypatch.setattr(packing, "PIECE_VALUES", values)
        load(quantized, kernels=kernels, threads=threads)
        (file,) = cache.glob("*.packed")
        packed.append(tensors_in(file))
        file.unlink()
    assert packed[0] == packed[1]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_no_piece_grows_with_a_gated_matrix(small, monkeypatch, kernels):
    monkeypatch.setattr(packing, "PIECE_VALUES", 1)
    tasks = ModelPlan(ModelOptions(str(small), kernels=kernels))._parts[""]
    (task,) = (task for task in tasks if "layers.0.mlp.gate_proj" in task.keys[0])
    rows = [piece.shape[0] for piece in task.pieces()]
    assert (sum(rows), max(rows)) == (768, 128 if kernels == "auto" else 64)


def test_every_thread_packs_at_the_same_time(small, cache, monkeypatch):
    plan, threads = ModelPlan(ModelOptions(str(small), threads=3)), set()
    pack, all_three = plan.backend.pack, threading.Barrier(3, timeout=60)

    def meet_once(matrix, form):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            all_three.wait()
        return pack(matrix, form)

    monkeypatch.setattr(plan.backend, "pack", meet_once)
    plan.load()
    assert len(threads) == 3


class ValuesRead(TorchFunctionMode):
    """Counts the 8-bit values that are converted, multiplied, summed or copied."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        reads = function.__name__ in ("float", "mul", "sum", "clone")
        if reads and arguments[0].dtype in (torch.int8, torch.float8_e4m3fn):
            self.count += arguments[0].numel()
        return function(*arguments, **options or {})


def test_a_rank_dequantises_its_own_rows_alone_and_gets_the_same_values(quantized):
    def read(rank_info):
        plan, found, counts = ModelPlan(ModelOptions(str(quantized)), rank_info), {}, Counter()
        for task in plan._parts[""]:
            if any(name in task.keys[0] for name in ("o_proj", "q_b_proj", "kv_b_proj")):
                with ValuesRead() as values:
                    found[task.keys[0]] = [
                        source.read_encoded()[0].clone() if source.read_encoded else source.read()
                        for source in task.sources
                    ]
                counts[task.keys[0]] = values.count
        return {key: torch.cat(parts) for key, parts in found.items()}, counts

    whole, whole_counts = read(None)
    halves = [read(RankInfo(ParallelLayout(tp=2), rank)) for rank in range(2)]
    output = "model.layers.0.self_attn.o_proj.weight:data"
    assert whole_counts[output] >= whole[output].numel()
    for key, values in whole.items():
        assert torch.equal(torch.cat([found[key] for found, _ in halves]), values)
        assert [2 * counts[key] for _, counts in halves] == [whole_counts[key]] * 2


@pytest.mark.parametrize("first", [False, True])
def test_mtp_adds_only_its_own_layer_to_the_cache(small, cache, first):
    digest = load(small, mtp=first).digest
    (main,) = cache.glob("*-tiled.packed")
    before = main.stat()
    assert load(small, mtp=not first).digest == digest
    assert main.stat().st_ctime_ns == before.st_ctime_ns
    (extra,) = set(cache.glob("*.packed")) - {main}
    assert all(key.startswith("model.layers.2.") for key in tensors_in(extra)[0])
    assert not any(key.startswith("model.layers.2.") for key in tensors_in(main)[0])
