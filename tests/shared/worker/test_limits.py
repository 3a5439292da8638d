"""Large requests through a real fleet: served up to their limits, and refused past them."""

import asyncio
import contextlib
import io
import json
import re

import msgspec
import pytest

from baton.shared.http.admission import BUDGET
from baton.shared.protocol import limits, routed
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Prompt, Task
from tests.support.models import random_tokens
from tests.support.servers import CHAT, COMPLETIONS, GREEDY

HELLO = [{"role": "user", "content": "Hello"}]
WITH_LOGPROBS = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20}


def upload(body):
    return io.BytesIO(json.dumps(body).encode())


PAST = {
    "salt": (COMPLETIONS, {"prompt": ["a"] * 100, "cache_salt": "s" * 7_000_000}, "cache_salt"),
    "messages": (CHAT, {"messages": HELLO * 20_001}, "messages"),
    "messages to count": ("/tokenize", {"messages": HELLO * 20_001}, "messages"),
    "biases": (
        COMPLETIONS,
        {"prompt": "a", "logit_bias": dict.fromkeys(range(65_537), 1)},
        "logit_bias",
    ),
    "logprobs": (CHAT, WITH_LOGPROBS | {"max_tokens": 2000}, "max_tokens"),
}


@pytest.mark.parametrize("case", PAST)
async def test_a_size_past_its_limit_is_refused_before_any_work(tiny_fleet, case):
    route, body, param = PAST[case]
    before = await tiny_fleet.metric("baton:prefill_computed_tokens_total")
    status, reply = await tiny_fleet.call(route, data=upload(body))
    assert (status, reply["error"]["param"]) == (400, param)
    assert re.search(", but it may | of length <= ", reply["error"]["message"])
    assert await tiny_fleet.metric("baton:prefill_computed_tokens_total") == before


async def test_a_request_without_max_tokens_is_not_taken_to_fill_the_context(tiny_fleet):
    reply = await tiny_fleet.ok(CHAT, WITH_LOGPROBS | {"logit_bias": {2: 100}})
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["stop"] * 128


async def test_large_requests_are_counted_by_their_samples(tiny_fleet):
    """Each request stays for as long as its stream is open."""
    decode = tiny_fleet.worker("decode")
    large = {"prompt": [[5]] * 8, "n": 128, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    async with contextlib.AsyncExitStack() as stack:
        asking = [
            asyncio.create_task(stack.enter_async_context(decode.open(COMPLETIONS, large)))
            for _ in range(BUDGET.samples // 1024 + 1)
        ]
        for opened in asyncio.as_completed(asking):
            if (refusal := await opened).status != 200:
                break
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert "1,024 samples" in await refusal.text()
        assert (await tiny_fleet.call(COMPLETIONS, large))[0] == 429
        await decode.ok("/tokenize", {"prompt": "An ordinary request still gets in."})
        for task in asking:
            task.cancel()
        await asyncio.wait(asking)
    await decode.until_empty()
    assert len(await decode.choices([5], n=9, max_tokens=1)) == 9


async def test_a_long_first_chunk_and_a_long_reply_pass_the_router_intact(tiny_fleet):
    body = GREEDY | {"prompt": random_tokens(500), "max_tokens": 2, "echo": True, "logprobs": 20}
    (whole,) = (await tiny_fleet.ok(COMPLETIONS, body | {"prompt_logprobs": 20}))["choices"]
    chunks = await tiny_fleet.stream(COMPLETIONS, body | {"prompt_logprobs": 20})
    first, second = (chunk["choices"][0] for chunk in chunks)
    assert len(json.dumps(first)) > 1 << 20
    assert first["prompt_logprobs"] == whole["prompt_logprobs"]
    assert [int(next(iter(row))) for row in whole["prompt_logprobs"][1:]] == body["prompt"][1:]
    for name, column in whole["logprobs"].items():
        assert first["logprobs"][name] + second["logprobs"][name] == column
        assert len(column) == 502


async def test_long_texts_and_lists_of_ids_are_written_in_slices(tiny_fleet):
    text = 'Grüße, "🦜"\n' * 8000
    tokens = (await tiny_fleet.ok("/tokenize", {"prompt": text}))["tokens"]
    assert len(tokens) > 1 << 16
    assert await tiny_fleet.ok("/detokenize", {"tokens": tokens}) == {"prompt": text}


@pytest.mark.slow
async def test_a_batch_of_ids_that_a_worker_takes_passes_the_router(tiny_fleet):
    """The prompts are all alike, so the prefix cache spares most of the work."""
    body = {"prompt": [random_tokens(1400)] * 490, "max_tokens": 1}
    assert 4.5e6 < len(json.dumps(body)) < 4.8e6
    await tiny_fleet.complete(body["prompt"][0], max_tokens=1)
    reply = await tiny_fleet.ok(COMPLETIONS, data=upload(body))
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (490, 686_000)


ONE, LONG = Prompt([5]), Prompt([5] * 4000)
UNPLANNED = {
    "cache_salt": Task([ONE], Sampling(1), cache_salt="s" * (limits.MAX_SALT_LENGTH + 1)),
    "stop_token_ids": Task([ONE], Sampling(1, stop_tokens=frozenset(range(1025)))),
    "2,500,000 tokens": Task([LONG] * 626, Sampling(1)),
    "prompt logprobs": Task([LONG] * 13, Sampling(1, prompt_logprobs=20)),
    "min_tokens": Task([ONE], Sampling(1, min_tokens=2)),
    "The reply would take": Task([ONE], Sampling(4000, logprobs=20), samples=128),
}


@pytest.mark.parametrize("words", UNPLANNED)
async def test_a_task_from_a_socket_is_held_to_the_planners_limits(tiny_fleet, words):
    decode = tiny_fleet.worker("decode")
    fingerprint = (await decode.complete([5], max_tokens=1))["system_fingerprint"]
    task = msgspec.structs.replace(UNPLANNED[words], fingerprint=fingerprint)
    data = io.BytesIO(msgspec.msgpack.encode(routed.Assignment(task)))
    status, reply = await decode.call(routed.GENERATE + COMPLETIONS, data=data)
    assert (status, words in reply["error"]["message"]) == (400, True)
