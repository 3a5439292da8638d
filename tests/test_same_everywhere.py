"""Tokens and logprobs are bit-identical, however the work is arranged."""

import json

import pytest

from tests.support.kernels import KERNELS
from tests.support.models import GRANITE, PRECISIONS, precision_flags
from tests.support.sameness import (
    ACCEPTED,
    DRAFTED,
    SMALL_VOCABULARY,
    assert_same_in_one_process,
    assert_same_through_the_split,
    sixteen_requests,
)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("arch", ["granitemoe", "deepseek_v32"])
def test_each_instruction_set(tiny_of, arch, precision, kernels):
    requests = sixteen_requests(longest=300, max_tokens=12)
    assert_same_in_one_process(
        tiny_of(arch, **SMALL_VOCABULARY), requests, kernels=kernels, **PRECISIONS[precision]
    )


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param(
            each, marks=pytest.mark.slow if each in ("bf16", "w8a8") else pytest.mark.exhaustive
        )
        for each in PRECISIONS
    ],
)
async def test_the_default_model_colocated_and_split(servers, precision):
    requests = sixteen_requests(longest=70, max_tokens=6)
    alone = assert_same_in_one_process(GRANITE, requests, **PRECISIONS[precision])
    layouts = "--prefill-args", "--block-size 32 --max-num-batched-tokens 50 --threads 1"
    fleet = servers.start("up", GRANITE, *precision_flags(precision), *layouts)
    await assert_same_through_the_split(fleet, requests, alone)


@pytest.mark.parametrize(
    ("arch", "precision"),
    [
        ("glm4_moe", "w4a8"),
        ("glm4_moe_lite", "bf16"),
        ("glm_moe_dsa", "w8a8"),
        ("granite", "w4a8"),
        ("kimi_k2", "w8a8"),
        ("minimax_m2", "bf16"),
        ("mistral", "fp32"),
        ("qwen2", "w8a8"),
        ("qwen3", "bf16"),
    ],
)
def test_families_that_are_variations_of_the_others(tiny_of, arch, precision):
    requests = sixteen_requests(longest=130, max_tokens=12)
    assert_same_in_one_process(tiny_of(arch, **SMALL_VOCABULARY), requests, **PRECISIONS[precision])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("arch", "method"),
    [
        ("deepseek_v2", "ngram"),
        ("deepseek_v3", "mtp"),
        ("deepseek_v32", "mtp"),
        ("mixtral", "ngram"),
        ("qwen3_moe", "ngram"),
    ],
)
async def test_each_family_with_and_without_speculation(servers, tiny_of, arch, method, precision):
    model, settings = tiny_of(arch, **SMALL_VOCABULARY), PRECISIONS[precision]
    requests = sixteen_requests(longest=130, max_tokens=12)
    alone = assert_same_in_one_process(model, requests, **settings)
    speculation = {"method": method, "num_speculative_tokens": 2}
    speculation |= {"prompt_lookup_min": 1} if method == "ngram" else {}
    assert (
        assert_same_in_one_process(model, requests, speculative_config=speculation, **settings)
        == alone
    )
    if precision == "w8a8" or arch == "deepseek_v32":
        flags = (
            f"--speculative-config={json.dumps(speculation)}",
            "--prefill-args",
            "--block-size 8",
        )
        fleet = servers.start("up", model, *precision_flags(precision), *flags)
        await assert_same_through_the_split(fleet, requests, alone)
        assert 0 < await fleet.metric(ACCEPTED) < await fleet.metric(DRAFTED)
