"""The experts that a reply names are transformers' own, however its tokens were computed."""

import base64
import io
import random

import numpy as np
import pytest
import torch

from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.oracle import load_oracle
from tests.support.proxy import router_over_cuts
from tests.support.servers import CHAT, COMPLETIONS, GREEDY

SMALL = {"vocab_size": 2048}
PROMPTS = [random_tokens(length, end=2000) for length in (1, 37, 70)]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
CRAMPED = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 8, "block_size": 16}


def outputs(llm, prompts=PROMPTS, **fields):
    params = greedy(20, **{"return_routed_experts": True} | fields)
    results = llm.generate(prompts, params, use_tqdm=False)
    return [each for result in results for each in result.outputs]


def plain(answers):
    return [(each.logprobs, each.routed_experts.tolist()) for each in answers]


def decoded(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))).tolist()


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_they_are_the_oracles_and_change_no_answer(tiny_of, kernels):
    model = tiny_of("deepseek_v3", **SMALL)
    with LocalLLM(model, kernels=kernels) as llm:
        (usual,) = outputs(llm, PROMPTS[1:2], return_routed_experts=None)
        (answer,) = outputs(llm, PROMPTS[1:2])
    assert usual.routed_experts is None and usual.token_ids == answer.token_ids
    assert kernels == "torch" or usual.logprobs == answer.logprobs
    oracle, tokens = load_oracle(model), PROMPTS[1] + answer.token_ids[:-1]
    layers = oracle.model.layers
    expected = np.zeros((len(tokens), len(layers), oracle.config.num_experts_per_tok), np.uint8)
    for number, layer in enumerate(layers):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts.register_forward_pre_hook(
                lambda _, inputs, at=number: expected.__setitem__((slice(None), at), inputs[1])
            )
    with torch.inference_mode():
        oracle(torch.tensor([tokens]))
    assert expected[:, -1].any() and answer.routed_experts.dtype == np.uint8
    assert np.sort(answer.routed_experts).tolist() == np.sort(expected).tolist()


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("granitemoe", NGRAM | CRAMPED | {"max_model_len": 100}),
        ("deepseek_v4", MTP),
        ("qwen3_5_moe_text", {"tensor_parallel_size": 2}),
        ("gemma4_text", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_they_depend_on_the_tokens_alone(tiny_of, arch, options):
    model = tiny_of(arch, **SMALL)
    sampled = {"n": 3, "temperature": 1, "seed": 1, "logit_bias": {8: 50, 9: 50}}
    with LocalLLM(model) as llm:
        expected = plain(answers := outputs(llm, **sampled))
        texts = [PROMPTS[at // 3] + each.token_ids[:-1] for at, each in enumerate(answers)]
        for again, (_, experts) in zip(outputs(llm, texts), expected, strict=True):
            assert again.routed_experts[:-19].tolist() == experts
    with LocalLLM(model, enable_return_routed_experts=True, **options) as llm:
        assert plain(outputs(llm, **sampled, return_routed_experts=None)) == expected
        for start in (50, 70):
            late = outputs(llm, PROMPTS[2:], **sampled, routed_experts_prompt_start=start)
            assert plain(late) == [(logprobs, rows[start:]) for logprobs, rows in expected[6:]]
        assert llm.metric("vllm:prefix_cache_hits_total") > 0
        if arch == "granitemoe":
            assert llm.metric("vllm:num_preemptions_total") > 0
            assert llm.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_a_dense_model_and_a_start_past_the_prompt_are_refused(tiny_of):
    with LocalLLM(tiny_of("llama", **SMALL)) as llm:
        with pytest.raises(ValueError, match="a model that has experts"):
            outputs(llm)
        with pytest.raises(ValueError, match="the prompt has only 1 tokens"):
            outputs(llm, routed_experts_prompt_start=2)


async def test_they_are_the_same_through_the_split_and_failover(tiny_fleet, servers):
    worker, received = tiny_fleet.worker("decode"), "baton:kv_received_tokens_total"
    body = GREEDY | {"prompt": PROMPTS[2], "return_routed_experts": True, "logprobs": None}
    body |= {"n": 2, "temperature": 1, "seed": 2, "max_tokens": 30}
    expected = list(map(decoded, (await worker.ok(COMPLETIONS, body))["choices"]))
    for start, pulled in ((0, 0), (69, 69)):
        before = await worker.metric(received)
        fields = {"routed_experts_prompt_start": start, "cache_salt": f"experts {start}"}
        choices = (await tiny_fleet.ok(COMPLETIONS, body | fields))["choices"]
        assert list(map(decoded, choices)) == [rows[start:] for rows in expected]
        assert await worker.metric(received) - before == pulled
    rng = random.Random(0)
    async with router_over_cuts(servers, worker, lambda: rng.randint(5000, 6000)) as router:
        choices = [chunk["choices"][0] for chunk in await router.stream(COMPLETIONS, body)]
        assert await router.metric("baton:failovers_total") > 1
    ends = sorted((each["index"], decoded(each)) for each in choices if "routed_experts" in each)
    assert ends == list(enumerate(expected))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    reply = await tiny_fleet.ok(CHAT, chat | {"return_routed_experts": True})
    assert len(decoded(reply["choices"][0])) == reply["usage"]["total_tokens"] - 1
    assert (await tiny_fleet.call("/v1/messages", chat | {"return_routed_experts": True}))[0] == 400
