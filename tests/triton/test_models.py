"""Whole models on the Triton back end."""

import asyncio
import itertools
import random
import re
import signal
from unittest import mock

import pytest
import torch

from baton.shared.engine import numerics
from baton.shared.ops.native.library import usable_instruction_sets
from baton.shared.ops.triton import program
from baton.shared.ops.triton.graphs import Graphs
from tests.support.engines import LocalLLM, greedy
from tests.support.gguf_files import TinyModel
from tests.support.models import PRECISIONS
from tests.support.packers import Awq, GptOss, Gptq
from tests.support.quantizers import quantize_checkpoint
from tests.support.sameness import ACCEPTED, DRAFTED, STYLES, as_served, served_answers
from tests.support.saved import VOCABULARY, Draft
from tests.support.tiny_configs import CONFIGS

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
SMALL = {"num_gpu_blocks_override": 64, "max_model_len": 512}
INT8 = SMALL | {"kv_cache_dtype": "int8"}
# Between them, these have every kind of layer.
KINDS = {
    "granitemoe": ("w8a8", ()),
    "deepseek_v32": ("w4a8", slow),
    "deepseek_v4": ("w8a8", slow),
    "gemma4_text": ("w4a8", slow),
    "gpt_oss": ("w8a8", slow),
    "qwen3_5_moe_text": ("w4a8", slow),
}
_CHANGES = {  # A short prompt then passes the window, and has more keys than the indexer picks.
    "sliding_window": 8,
    "index_topk": 4,
    "moe_intermediate_size": 32,  # the least for 4 bits
    "intermediate_size": 64,
}


def saved(arch, folder, **changes):
    own = {key: value for key, value in _CHANGES.items() if key in CONFIGS[arch]}
    return str(Draft(arch, **own | changes).save(folder / arch))


def requests_of(*lengths, max_tokens=3):
    prompts = (random.Random(n).choices(range(VOCABULARY), k=n) for n in lengths)
    return [
        (prompt, greedy(max_tokens, logprobs=3, **STYLES[i % len(STYLES)]))
        for i, prompt in enumerate(prompts)
    ]


@pytest.fixture
def replays(monkeypatch):
    """Gets an item for each replay of a captured step. It also skips the check at start-up, whose
    cases test_kernels.py has."""
    noted, capture = [], Graphs.capture

    def noting(graphs, work):
        replay = capture(graphs, work)
        return lambda: noted.append(replay())

    monkeypatch.setattr(Graphs, "capture", noting)
    monkeypatch.setattr(numerics, "short_form", lambda encodings: [])
    return noted


def assert_native_bits(model, on_triton, requests, **settings):
    llm = LocalLLM(model, **settings, **on_triton)
    answers = llm.answers(requests)
    for kernels in usable_instruction_sets():
        native = LocalLLM(model, **settings, kernels=kernels)
        assert answers == native.answers(requests)
        assert llm.engine.kernels == native.engine.kernels
        assert llm.engine.executor.driver.loads() == native.engine.executor.driver.loads()
    return llm


@pytest.mark.parametrize(
    ("arch", "precision"),
    [
        *(pytest.param(arch, each, marks=marks) for arch, (each, marks) in KINDS.items()),
        *(pytest.param(arch, "fp32", marks=exhaustive) for arch in CONFIGS),
    ],
)
def test_logprobs_are_those_of_the_native_kernels(on_triton, tmp_path, replays, arch, precision):
    """The second step has parts of three prompts, and is padded. Three streams then decode in a
    step that is padded to four."""
    settings = PRECISIONS[precision] | INT8 | {"max_num_batched_tokens": 14}
    with mock.patch.object(program, "numbers_of", wraps=program.numbers_of) as padding:
        assert_native_bits(saved(arch, tmp_path), on_triton, requests_of(21, 2, 3), **settings)
    assert replays and {16, 4} <= {call.args[1].rows for call in padding.call_args_list}


@slow
def test_new_weights_and_their_routed_experts_are_the_native_ones(on_triton, tmp_path, replays):
    """A step that was captured with the old weights must not be replayed."""
    old, new = (str(Draft("granitemoe", seed).save(tmp_path / str(seed))) for seed in (0, 1))

    def answer(llm):
        (result,) = llm.generate([5, 6], greedy(3, return_routed_experts=True), use_tqdm=False)
        return result.outputs[0].logprobs, result.outputs[0].routed_experts.tolist()

    settings = PRECISIONS["w8a8"] | INT8
    with LocalLLM(new, **settings) as native, LocalLLM(old, **settings, **on_triton) as llm:
        before = answer(llm)
        assert replays
        llm.update_weights_from_disk(new)
        assert before != answer(llm) == answer(native)


@slow
def test_a_file_of_many_encodings_has_the_native_logprobs(on_triton, tmp_path, replays):
    types = ["Q4_K", "Q6_K", "IQ4_XS", "Q5_0", "Q5_K", "Q8_0", "MXFP4", "Q4_1", "F16", "IQ4_NL"]
    turns = itertools.cycle([*types, "Q4_0", "Q5_1", "NVFP4"])
    widths = {"hidden_size": 256, "moe_intermediate_size": 256, "num_key_value_heads": 1}
    model = TinyModel.of("qwen3_moe", num_experts=2, num_experts_per_tok=1, **widths)
    file = model.quantize(lambda *_: next(turns)).write(tmp_path / "a.gguf")
    assert_native_bits(str(file), on_triton, requests_of(3, max_tokens=1), **INT8)


@exhaustive
@pytest.mark.parametrize(
    ("arch", "form", "matrices"),
    [
        ("gpt_oss", GptOss(), r"experts\.\w+_proj$"),
        ("qwen3_moe", Awq(group_size=32), r"_proj\.weight$"),
        ("qwen3_moe", Gptq(4, 32, act_order=True), r"_proj\.weight$"),
    ],
    ids=["MXFP4", "AWQ", "GPTQ"],
)
def test_a_quantised_checkpoint_has_the_native_logprobs(
    on_triton, tmp_path, replays, arch, form, matrices
):
    model = saved(arch, tmp_path, hidden_size=64)
    folder, _ = quantize_checkpoint(model, form, tmp_path, lambda n, _: re.search(matrices, n))
    assert_native_bits(str(folder), on_triton, requests_of(5, 2), **INT8)


@pytest.mark.parametrize(
    ("arch", "layers"),
    [
        pytest.param("deepseek_v32", {"num_nextn_predict_layers": 1}, marks=exhaustive),
        pytest.param("qwen3_5_moe_text", {"mtp_num_hidden_layers": 1}, marks=slow),
    ],
)
def test_drafts_are_those_of_the_native_kernels(on_triton, tmp_path, replays, arch, layers):
    speculation = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    model, settings = saved(arch, tmp_path, **layers), PRECISIONS["w8a8"] | INT8 | speculation
    requests = [(list(range(5)), greedy(8, **STYLES[-1]))]
    llm = assert_native_bits(model, on_triton, requests, **settings)
    assert replays and 0 < llm.metric(ACCEPTED) <= llm.metric(DRAFTED)


@pytest.mark.parametrize(
    "arch", ["granitemoe", *(pytest.param(arch, marks=exhaustive) for arch in [*KINDS][1:])]
)
def test_bf16_does_not_depend_on_the_batch_and_names_the_device(on_triton, tmp_path, replays, arch):
    model, requests = saved(arch, tmp_path), requests_of(19, 2, 3, max_tokens=2)
    settings = PRECISIONS["bf16"] | SMALL | on_triton
    chunked = LocalLLM(model, **settings, max_num_batched_tokens=8, block_size=128)
    assert chunked.one_by_one(requests) == LocalLLM(model, **settings).answers(requests)
    assert chunked.engine.kernels.startswith("triton 3.")
    assert ("interpreter" in chunked.engine.kernels) == (on_triton["device"] == "cpu")


def flags_of(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


@slow
async def test_triton_and_native_workers_hand_off_and_fail_over(servers, on_triton, tmp_path):
    model, shared = saved("granitemoe", tmp_path), PRECISIONS["w8a8"] | INT8
    triton = servers.worker(model, "kv_both", *flags_of(shared | on_triton))
    native = servers.worker(model, "kv_both", *flags_of(shared), "--block-size=32")
    alone, strict = LocalLLM(model, **shared), ["--require-same-fingerprint"]
    for prefill, decode, length in (triton, native, 20), (native, triton, 19):
        router, requests = servers.router(prefill, decode, flags=strict), requests_of(length)
        assert await served_answers(router, requests) == as_served(alone.answers(requests))
        assert await decode.metric("baton:kv_received_tokens_total") == length - 1

    # The Triton worker is the only decoder until it has made two tokens, and is then killed.
    requests, made = requests_of(9, max_tokens=400), "vllm:generation_tokens_total"
    before = await triton.metric(made)
    answers = asyncio.create_task(served_answers(router, requests))
    while await triton.metric(made) < before + 2:
        await asyncio.sleep(0.01)
    triton.process.send_signal(signal.SIGSTOP)
    await router.ok(f"/workers/{router.workers()[0]['id']}", {"role": "decode"}, method="PATCH")
    triton.process.kill()
    assert await answers == as_served(alone.answers(requests))
    assert await router.metric("baton:failovers_total") == 1


@exhaustive
@pytest.mark.parametrize("layout", ["-tp 2", "-dp 2 -ep"])
async def test_ranks_have_the_bits_of_one_native_rank(servers, on_triton, tmp_path, layout):
    if on_triton["device"] == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("only one GPU")
    model, shared = saved("granitemoe", tmp_path), PRECISIONS["w8a8"] | INT8
    worker = servers.start("serve", model, *flags_of(shared | on_triton), *layout.split())
    requests = requests_of(20, 5)
    expected = as_served(LocalLLM(model, **shared).answers(requests))
    assert await served_answers(worker, requests) == expected
