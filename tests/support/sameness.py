"""A mixed batch of requests, and its answers from a server, for comparing bit by bit."""

import asyncio

from tests.support.engines import greedy
from tests.support.models import random_tokens

# With the usual 49,152 tokens, the logits would take most of a tiny model's time.
SMALL_VOCABULARY = {"vocab_size": 2051}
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
