"""Every layout gives the bits of one process. `./test.sh -m layouts` runs the whole matrix."""

import asyncio

import pytest

from tests.support.engines import LocalLLM
from tests.support.models import GRANITE, PRECISIONS, precision_flags
from tests.support.quantizers import ascend, quantize_checkpoint
from tests.support.sameness import (
    as_served,
    assert_same_through_the_split,
    served_answers,
    sixteen_requests,
)

pytestmark = pytest.mark.layouts

ETP = "-ep --additional-config.expert_tensor_parallel_size"
BALANCED = "--enable-eplb --eplb-config.step_interval=3 --eplb-config.num_redundant_experts=4"
GLOO = "--disable-custom-all-reduce"
REBALANCES = "baton:expert_rebalances_total"
LAYOUTS = {
    "tp2": "-tp 2",
    "tp4": "-tp 4 -ep",
    "tp8": "-tp 8 -ep",
    "dp2": "-dp 2",
    "dp2-ep": "-dp 2 -ep",
    "tp2-dp2-ep": "-tp 2 -dp 2 -ep",
    "ep2-etp2": f"-tp 2 -dp 2 {ETP}=2",
    "ep1-etp4": f"-tp 4 {ETP}=4",
    "uneven-etp3": "-dp 3",
    "balanced": f"-tp 2 -dp 2 -ep {BALANCED}",
    "balanced-async-etp2": f"-tp 2 -dp 2 {ETP}=2 {BALANCED} --eplb-config.async=true",
}
LAYOUTS |= {
    exchange: f"-tp 2 -dp 2 {ETP}=2 --all2all-backend {exchange}"
    for exchange in ("all_gather", "high_throughput", "low_latency")
}
LAYOUTS |= {f"gloo-{name}": f"{flags} {GLOO}" for name, flags in LAYOUTS.items()}
MODELS = {
    "deepseek_v32": '--speculative-config {"method":"mtp","num_speculative_tokens":2}',
    "qwen3_moe": '--speculative-config {"method":"ngram","prompt_lookup_min":1}',
}
QUICK = {
    ("deepseek_v32", "w8a8", "balanced-async-etp2"),
    ("deepseek_v32", "bf16", "gloo-tp2-dp2-ep"),
    ("qwen3_moe", "bf16", "balanced"),
    ("qwen3_moe", "w4a8", "balanced"),
    ("qwen3_moe", "w8a8", "uneven-etp3"),
}
REQUESTS = sixteen_requests(longest=130, max_tokens=12)
_known = {}


def alone(model, precision, requests=REQUESTS):
    if (model, precision) not in _known:
        _known[model, precision] = LocalLLM(model, **PRECISIONS[precision]).answers(requests)
    return _known[model, precision]


def matrix():
    """Precisions take turns, so that each layout and each model meets several. In the slow set the
    models take turns too, and so do shared memory and gloo, except that each exchange has both."""
    precisions, cases = list(PRECISIONS), {}
    for i, arch in enumerate(MODELS):
        for j, layout in enumerate(LAYOUTS):
            on_gloo, number = divmod(j, len(LAYOUTS) // 2)
            has_link = number % 2 == on_gloo or "all2all" in LAYOUTS[layout]
            is_its_turn = has_link and (i + number // 2 + on_gloo) % 2
            case = arch, precisions[(i + j) % len(precisions)], layout
            cases[case] = pytest.mark.slow if is_its_turn else pytest.mark.exhaustive
    others = (pytest.param(*case, marks=mark) for case, mark in cases.items() if case not in QUICK)
    return [*sorted(QUICK), *others]


@pytest.mark.parametrize(("arch", "precision", "layout"), matrix())
async def test_a_layout_gives_the_bits_of_one_process(servers, tiny_of, arch, precision, layout):
    flags = f"{LAYOUTS[layout]} {MODELS[arch]} --max-num-batched-tokens 50".split()
    worker = servers.start("serve", tiny_of(arch), *precision_flags(precision), *flags)
    expected = as_served(alone(tiny_of(arch), precision))
    assert await served_answers(worker, REQUESTS) == expected
    # Alone, a request leaves replicas idle, and has fewer tokens than its replica has ranks.
    assert await served_answers(worker, REQUESTS[:1]) == expected[:1]
    assert await worker.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert ("shared memory" in worker.log) != layout.startswith("gloo")
    # Experts that move in the background are switched to in the first step after they arrive.
    async with asyncio.timeout(120):
        while "async" in layout and not await worker.metric(REBALANCES):
            assert await served_answers(worker, REQUESTS) == expected
    assert (await worker.metric(REBALANCES) > 0) == ("balanced" in layout)
    await worker.until_empty()


@pytest.mark.parametrize(
    ("arch", "prefill", "decode"),
    [
        ("deepseek_v32", "-tp 2 -ep", "-dp 2 -ep"),
        pytest.param("deepseek_v32", "-tp 1", "-tp 2 -dp 2 -ep", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "-tp 8 -ep", "-tp 2 -dp 2", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "-tp 2 -dp 2 -ep", "-tp 8", marks=pytest.mark.exhaustive),
        ("llama", "-tp 4", "-tp 2 --block-size 8"),  # It has 2 KV heads.
    ],
)
async def test_unlike_layouts_across_the_split(servers, tiny_of, arch, prefill, decode):
    model, layouts = tiny_of(arch), ("--prefill-args", prefill, "--decode-args", decode)
    fleet = servers.start("up", model, "--dtype=bfloat16", *MODELS.get(arch, "").split(), *layouts)
    await assert_same_through_the_split(fleet, REQUESTS, alone(model, "bf16"))
    # One copy of each head and latent, in bf16, however many ranks hold it.
    token_bytes = {"deepseek_v32": 4 * (80 + 32), "qwen3_moe": 3 * 4 * 64, "llama": 3 * 2 * 32}
    received = await fleet.metric("baton:kv_received_tokens_total")
    assert await fleet.metric("baton:kv_sent_bytes_total") == 2 * token_bytes[arch] * received
    await fleet.until_empty()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param("w8a8", marks=pytest.mark.slow),
        pytest.param("bf16", marks=pytest.mark.exhaustive),
    ],
)
async def test_the_default_model_on_two_ranks(servers, precision):
    requests = sixteen_requests(longest=70, max_tokens=6)
    worker = servers.start("serve", GRANITE, *precision_flags(precision), "-tp", 2, "-ep")
    expected = as_served(alone(GRANITE, precision, requests))
    assert await served_answers(worker, requests) == expected


@pytest.mark.parametrize(
    ("ranks", "slices"),
    [
        (2, 2),
        pytest.param(16, 16, marks=pytest.mark.slow),
        pytest.param(16, 1, marks=pytest.mark.exhaustive),
    ],
)
async def test_a_checkpoint_that_is_w8a8_already(servers, tiny_of, tmp_path, ranks, slices):
    model, _ = quantize_checkpoint(tiny_of("deepseek_v3"), ascend, tmp_path)
    worker = servers.start("serve", model, *f"-tp {ranks} {ETP}={slices}".split())
    assert await served_answers(worker, REQUESTS) == as_served(alone(model, "fp32"))
