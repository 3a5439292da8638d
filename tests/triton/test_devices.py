"""Mistakes that the interpreter would hide, because its device is the host.

Torch's meta device stands in for a GPU. Its tensors have no memory, so reading one on the host,
which on a GPU would be a wait, raises an error.
"""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from baton.shared.engine import numerics
from baton.shared.models import loader
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.triton.backend import TritonBackend
from baton.shared.ops.triton.collectives import TritonCollectives
from baton.shared.ops.triton.launch import INTERPRETED, Launch
from baton.shared.parallel.communicators import Communicators
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from baton.shared.parallel.torch_communicator import TorchCommunicator
from tests.support.engines import LocalLLM, greedy
from tests.support.models import PRECISIONS
from tests.support.saved import Draft
from tests.support.tiny_configs import CONFIGS
from tests.triton.test_models import INT8, KINDS, saved

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="a GPU shows these mistakes itself")
META = torch.device("meta")


@pytest.fixture
def launched(monkeypatch):
    """Gets each kernel's name with the device of each of its operands. No kernel runs."""
    noted, sample = set(), TritonBackend.sample

    def note(launch):
        tensors = filter(torch.is_tensor, tree_leaves((launch.arguments, launch.added)))
        noted.update((launch.kernel.fn.__name__, each.device) for each in tensors)

    def zeros(backend, logits, draws):
        with mock.patch.object(torch.Tensor, "tolist", lambda tokens: [0] * len(tokens)):
            return sample(backend, logits, draws)

    monkeypatch.setattr(Launch, "run", note)
    monkeypatch.setattr(TritonBackend, "sample", zeros)
    monkeypatch.setattr(loader, "select_backend", lambda *_: TritonBackend(META))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 1 << 30))
    monkeypatch.setattr(numerics, "short_form", lambda encodings: [])
    return noted


@pytest.mark.parametrize(
    "arch",
    [pytest.param(arch, marks=() if arch in KINDS else pytest.mark.exhaustive) for arch in CONFIGS],
)
def test_a_step_has_its_operands_on_the_device_and_reads_only_its_tokens(launched, tmp_path, arch):
    with LocalLLM(saved(arch, tmp_path), **PRECISIONS["w8a8"], **INT8) as llm:
        llm.generate(list(range(21)), greedy(3, logprobs=None), use_tqdm=False)
    assert {("attend", META), ("sample", META)} <= launched
    assert not {name for name, device in launched if device != META}


def test_a_tied_head_goes_to_the_device_once(launched, tmp_path):
    draft = Draft("granitemoe", tie_word_embeddings=True, intermediate_size=64)
    draft.tensors.pop(draft.head, None)
    with LocalLLM(str(draft.save(tmp_path)), **PRECISIONS["w4a8"], **INT8) as llm:
        decoder = llm.engine.executor.driver.model.decoder
        assert decoder.embedding.table.encoded[0] is decoder.head.shard.encoded[0]


@pytest.mark.parametrize(("rows", "waits"), [(128, False), (129, True)])
def test_only_a_large_exchange_of_tokens_reads_the_device(rows, waits):
    rank_info, link = RankInfo(ParallelLayout(dp=4, etp=2), 1), mock.Mock(TorchCommunicator)
    link.all_to_all = lambda x, sent, received: x.new_empty(sum(received), *x.shape[1:])
    comm = TritonCollectives(Communicators({rank_info.world: link}), "low_latency", [rows] * 4)
    x = torch.empty(rows, 32, device=META)
    operands = x, x.new_empty(rows, 2, dtype=torch.int32), ExpertMap(rank_info, 8, META)

    def exchange():
        return comm.run_experts(*operands, lambda work: x.new_empty(len(work.experts), 1, 16))

    if waits:
        with pytest.raises(NotImplementedError, match="nonzero"):
            exchange()
    else:
        assert exchange().shape == (rows, 2, 32)
