"""A mixed batch of requests, and its answers from a server, for comparing bit by bit."""

import asyncio

from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.proxy import router_over_cuts

# With the usual 49,152 tokens, the logits would take most of a tiny model's time.
SMALL_VOCABULARY = {"vocab_size": 2051}
DRAFTED, ACCEPTED = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
STYLES = [
    {"temperature": 0},
    {"temperature": 1.0, "seed": 7},
    {"temperature": 0.8, "seed": 8, "top_k": 40, "top_p": 0.9},
    {"temperature": 1.2, "seed": 9, "top_p": 0.95, "repetition_penalty": 1.3},
    # Drafts are often right for these two, although the weights are random. The first answer has
    # only two tokens, so it repeats itself. In the second, the seed decides more than the logits.
    {"temperature": 9.0, "seed": 10, "logit_bias": {"5": 100, "6": 100}, "top_k": 2},
    {"temperature": 500.0, "seed": 11},
]


def sixteen_requests(longest, max_tokens):
    lengths = [longest, 1, 15, 16, 17, *range(2, 13)]
    return [
        (random_tokens(length, end=2000), greedy(max_tokens, logprobs=3, **STYLES[i % len(STYLES)]))
        for i, length in enumerate(lengths)
    ]


async def served_answers(server, requests):
    """Each token with its logprob. All requests are sent at once."""

    async def ask(prompt, params, style):
        (choice,) = await server.choices(prompt, max_tokens=params.max_tokens, **style)
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    asked = (ask(*request, STYLES[i % len(STYLES)]) for i, request in enumerate(requests))
    return await asyncio.gather(*asked)


def as_served(answers):
    return [[(each.token, each.logprob) for each in answer] for answer in answers]


async def assert_same_through_the_split(fleet, requests, alone):
    assert await served_answers(fleet, requests) == as_served(alone)
    assert await fleet.metric("baton:kv_received_tokens_total") > 0
    assert await fleet.metric("baton:kv_transfer_failures_total") == 0


async def assert_same_after_failovers(servers, model, max_tokens=200):
    worker = servers.start("serve", model)
    body = {"prompt": random_tokens(50, end=2000), "max_tokens": max_tokens, "ignore_eos": True}
    body |= {"seed": 1, "logprobs": 0, "return_token_ids": True}

    async def choices(server):
        return [each["choices"] for each in await server.stream("/v1/completions", body)]

    async with router_over_cuts(servers, worker, lambda: 30_000) as router:
        assert await choices(router) == await choices(worker)
        assert await router.metric("baton:failovers_total") > 1


def assert_same_in_one_process(model, requests, **settings):
    """Returns the answers, as computed one at a time."""
    alone = LocalLLM(model, **settings, enable_prefix_caching=False).one_by_one(requests)

    batched = LocalLLM(model, **{"speculative_config": None} | settings, threads=3)
    assert batched.answers(requests) == alone
    assert batched.metric("vllm:prefix_cache_hits_total") == 0
    assert batched.answers(requests) == alone
    assert batched.metric("vllm:prefix_cache_hits_total") > 0

    chunked = LocalLLM(model, **settings, threads=1, max_num_batched_tokens=23, block_size=64)
    assert chunked.answers(requests) == alone

    size = rate if (rate := batched.engine.kv.rate) > 1 else 5
    blocks = max(len(prompt) + params.max_tokens for prompt, params in requests) // size + 2
    crowded = LocalLLM(model, **settings, block_size=size, num_gpu_blocks_override=blocks)
    assert crowded.answers(requests) == alone
    assert crowded.metric("vllm:num_preemptions_total") > 0

    if "speculative_config" in settings:
        for llm in (batched, chunked, crowded):
            assert 0 < llm.metric(ACCEPTED) < llm.metric(DRAFTED)
    return alone
