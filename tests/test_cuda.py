"""`--device cuda`, through real processes. test_oracle.py covers each family there."""

import asyncio

import pytest
import torch

from tests.support.models import random_tokens
from tests.support.oracle import assert_greedy, load_oracle
from tests.support.processes import external_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize(("arch", "method"), [("granitemoe", "ngram"), ("deepseek_v32", "mtp")])
async def test_the_split_on_cuda_equals_transformers(servers, tiny_of, arch, method):
    model, prompt = tiny_of(arch), random_tokens(320)
    speculation = f'{{"method": "{method}", "num_speculative_tokens": 2}}'
    flags = "--device=cuda", "--num-gpu-blocks-override=200", "--speculative-config", speculation
    fleet = servers.start("up", model, *flags)
    (choice,) = await fleet.choices(prompt)
    tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert_greedy(load_oracle(model), prompt, tokens, logprobs)
    assert await fleet.metric("baton:kv_received_tokens_total") == 319

    ask = {"n": 3, "temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2, "min_tokens": 2}
    choices = await fleet.choices(prompt, **ask, logit_bias={"5": 1})
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    await fleet.until_empty()


@pytest.mark.parametrize("exchange", ["all_gather", "high_throughput", "low_latency"])
async def test_ranks_on_nccl_equal_transformers(servers, tiny_of, exchange):
    """NCCL refuses two ranks on one GPU unless it takes them for different hosts."""
    model = tiny_of("deepseek_v32")
    flags = "--device cuda --num-gpu-blocks-override 50 --distributed-executor-backend"
    flags += " external_launcher -tp 2 -dp 2 -ep --additional-config.expert_tensor_parallel_size=2"
    flags += " --speculative-config.method=mtp --enable-eplb --eplb-config.step_interval=2"
    flags += f" --eplb-config.async=true --all2all-backend {exchange}"
    leader, *_ = (
        servers.worker(model, "kv_consumer", *flags.split(), env=env | {"NCCL_HOSTID": env["RANK"]})
        for env in external_ranks(4)
    )
    prefill = servers.worker(model, "kv_producer", "--speculative-config.method=mtp")
    router, prompts = servers.router(prefill, leader), [random_tokens(n) for n in (1, 70, 200)]
    for prompt, (choice,) in zip(
        prompts, await asyncio.gather(*map(router.choices, prompts)), strict=True
    ):
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        assert_greedy(load_oracle(model), prompt, tokens, logprobs)
    assert await leader.metric("baton:kv_received_tokens_total") == 69 + 199
    assert await leader.metric("baton:expert_rebalances_total") > 0
