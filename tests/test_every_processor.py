"""With an int8 cache and quantised weights, every back end gives the same bits."""

import pytest

from baton.shared.engine.numerics import EVERY_PROCESSOR
from baton.shared.engine.startup import footprint
from baton.shared.models.loader import ModelPlan
from baton.shared.ops.native.library import usable_instruction_sets
from baton.shared.options import ModelOptions
from tests.support.engines import LocalLLM
from tests.support.models import PRECISIONS, precision_flags, random_tokens
from tests.support.oracle import divergences, load_oracle
from tests.support.proxy import router_over_cuts
from tests.support.sameness import (
    SMALL_VOCABULARY,
    assert_same_in_one_process,
    assert_same_through_the_split,
    sixteen_requests,
)

INT8 = {"kv_cache_dtype": "int8"}
REQUESTS = sixteen_requests(longest=300, max_tokens=6)[:6]
# Between them, these have every kind of layer.
KINDS = {
    "granitemoe": "w8a8",
    "deepseek_v32": "w4a8",
    "deepseek_v4": "w8a8",
    "gemma4_text": "w4a8",
    "gpt_oss": "w8a8",
    "qwen3_5_moe_text": "w4a8",
}


@pytest.mark.parametrize("arch", KINDS)
def test_every_instruction_set_gives_the_same_bits(tiny_of, arch):
    model, settings = tiny_of(arch, **SMALL_VOCABULARY), PRECISIONS[KINDS[arch]] | INT8
    first, *others = (
        LocalLLM(model, kernels=each, **settings) for each in usable_instruction_sets()
    )
    expected = first.answers(REQUESTS)
    for llm in others:
        assert llm.answers(REQUESTS) == expected
        assert llm.engine.kernels == first.engine.kernels


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("arch", ["deepseek_v3", "deepseek_v4", "gpt_oss"])
def test_the_int8_cache_stays_close_to_transformers(tiny_of, arch, kernels):
    model, prompt = tiny_of(arch, smooth=True, **SMALL_VOCABULARY), random_tokens(32, end=2000)
    llm = LocalLLM(model, kernels=kernels, **INT8)
    assert 1e-6 < divergences(llm, load_oracle(model), prompt).mean() < 0.005


@pytest.mark.parametrize(
    ("arch", "decode"), [("deepseek_v4", ""), ("deepseek_v32", ""), ("gpt_oss", "-tp 2")]
)
async def test_one_instruction_set_prefills_for_another(servers, tiny_of, arch, decode):
    model, requests = tiny_of(arch, **SMALL_VOCABULARY), sixteen_requests(130, max_tokens=12)
    alone = assert_same_in_one_process(model, requests, **PRECISIONS[KINDS[arch]], **INT8)
    flags = *precision_flags(KINDS[arch]), "--kv-cache-dtype=int8", "--require-same-fingerprint"
    roles = "--prefill-args", "--kernels portable", "--decode-args", f"{decode} --block-size 32"
    await assert_same_through_the_split(servers.start("up", model, *flags, *roles), requests, alone)


@pytest.mark.parametrize("kernels", [s for s in usable_instruction_sets() if s != "portable"])
async def test_two_instruction_sets_take_over_from_each_other(servers, tiny_of, kernels):
    """Each cut moves the stream to the other worker."""
    model = tiny_of("granitemoe", **SMALL_VOCABULARY)
    flags = *precision_flags("w8a8"), "--kv-cache-dtype=int8", "--kernels"
    portable, fast = (servers.worker(model, "kv_both", *flags, k) for k in ("portable", kernels))
    body = {"prompt": random_tokens(50, end=2000), "max_tokens": 60, "ignore_eos": True}
    body |= {"seed": 1, "logprobs": 0, "return_token_ids": True}

    async def choices(server):
        return [each["choices"] for each in await server.stream("/v1/completions", body)]

    async with router_over_cuts(servers, portable, lambda: 6000, 1, [fast]) as router:
        moved = await choices(router)
        assert await router.metric("baton:failovers_total") > 1
    assert await fast.metric("baton:kv_received_tokens_total") > 0
    for worker in portable, fast:
        assert await worker.metric("vllm:generation_tokens_total") > 1
        assert await choices(worker) == moved


@pytest.mark.parametrize("arch", ["granitemoe", "deepseek_v32"])
def test_the_int8_cache_takes_little_over_half_the_bytes(tiny_of, arch):
    model = tiny_of(arch, **SMALL_VOCABULARY)
    wide, narrow = (
        footprint(ModelPlan(ModelOptions(model, cache_dtype=each))).token_bytes
        for each in ("bfloat16", "int8")
    )
    assert 0.5 < narrow / wide < 0.6


def test_a_matrix_in_bf16_or_another_cache_ties_the_bits_to_the_processor(tiny):
    for settings in (PRECISIONS["bf16"] | INT8, PRECISIONS["w8a8"]):
        assert EVERY_PROCESSOR not in LocalLLM(tiny, **settings).engine.kernels
