"""A request that moves gets the same answer, and a request that kills its workers is stopped."""

import asyncio
import json
import random
import time

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from benchmarks import chaos
from tests.support.models import random_tokens
from tests.support.processes import children_of
from tests.support.proxy import router_over_cuts
from tests.support.servers import CHAT, COMPLETIONS, GREEDY
from tests.support.stand_in import entry_of

PARROT = [10813, 116, 246]  # The bytes of 🦜, as three tokens.
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.fixture(scope="module")
def worker(module_servers, tiny):
    return module_servers.worker(tiny, "kv_both")


def by_sample(chunks):
    """Samples may interleave differently, and so may the running usage."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    return sorted(choices, key=lambda choice: choice["index"]), counts


async def test_a_stream_that_is_cut_at_any_byte_goes_on_exactly(servers, worker):
    sampled = GREEDY | USAGE | {"temperature": 1, "seed": 4, "max_tokens": 40, "logprobs": 0}
    words = sampled | {"prompt": [5, 6], "n": 3, "presence_penalty": 1, "repetition_penalty": 2}
    text = (await worker.choices(**words | {"stream": False}))[1]["text"]
    asked = [
        (COMPLETIONS, words | {"stop": [text[90:125], text[20:50] + "!"]}),  # and a false start
        (
            COMPLETIONS,
            sampled
            | {
                "prompt": [5],
                "max_tokens": 90,
                "logit_bias": dict.fromkeys(PARROT, 99),
                "temperature": 9,
            },
        ),
        (CHAT, sampled | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}),
    ]
    expected, rng = [by_sample(await worker.stream(*each)) for each in asked], random.Random(0)
    assert any(choice["stop_reason"] for choice in expected[0][0])
    assert any(ord(letter) > 0xFFFF for choice in expected[1][0] for letter in choice["text"])
    async with router_over_cuts(servers, worker, lambda: rng.randint(1100, 1800)) as router:
        for _ in range(2):
            assert [by_sample(await router.stream(*each)) for each in asked] == expected
        assert await router.metric("baton:failovers_total") > 100
    await worker.until_empty()


async def test_a_request_without_a_seed_keeps_the_one_that_it_was_given(servers, tiny):
    first, second = (servers.worker(tiny, "kv_both", "--seed", 1) for _ in range(2))
    body = GREEDY | USAGE | {"prompt": [5], "temperature": 1}
    async with router_over_cuts(servers, first, lambda: 2000) as router:
        moved = by_sample(await router.stream(COMPLETIONS, body))
        (row,) = (await router.ok("/activity"))["requests"]["ended"]
    assert (row["state"], row["moves"] > 0, row["output_tokens"]) == ("finished", True, 16)
    assert moved == by_sample(await second.stream(COMPLETIONS, body))
    assert moved != by_sample(await second.stream(COMPLETIONS, body))


async def test_a_request_that_gets_nowhere_is_tried_three_times_only(servers, worker):
    tries = []
    async with router_over_cuts(servers, worker, lambda: tries.append(1) or 0, wires=5) as router:
        status, reply = await router.call(COMPLETIONS, {"prompt": [5], "stream": True})
        assert (status, len(tries)) == (502, 3)
        assert "not tried again" in reply["error"]["message"]
        await router.complete([5])


async def test_a_stream_never_moves_to_other_weights(servers, tiny, tiny_of):
    own, other = (servers.worker(model, "kv_both") for model in (tiny, tiny_of("granitemoe", 1)))
    router = servers.router(own, own, other, flags=["--split-threshold", 99])
    endless = GREEDY | {"prompt": [5], "max_tokens": 100_000, "stream": True}
    async with router.open(COMPLETIONS, endless) as reply:
        await reply.content.readuntil(b"\n\n")
        own.process.kill()
        *_, last, done, _ = (await reply.text()).split("\n\n")
    assert "another fingerprint" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"


@pytest.mark.parametrize("end", [b"\n\n", b"\r\n\r\n"])
async def test_a_plain_openai_server_is_relayed_but_its_stream_is_not_repeated(servers, end):
    async def answer(request):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        if request.method == "POST":
            await stream.write(b'data: {"text": "once"}' + end)
            await relayed.wait()
            request.transport.abort()
        return stream

    relayed = asyncio.Event()
    async with RawTestServer(answer) as one, RawTestServer(answer) as other:
        router = await asyncio.to_thread(servers.router, one, one, other)
        async with router.open(COMPLETIONS, {"prompt": "Hi", "stream": True}) as reply:
            assert await reply.content.readuntil(end) == b'data: {"text": "once"}' + end
            relayed.set()
            last, done, _ = (await reply.text()).split("\n\n")
    assert (json.loads(last.removeprefix("data: "))["error"]["code"], done) == (502, "data: [DONE]")


async def test_up_restarts_a_dead_worker_with_back_off_while_requests_wait(servers, tiny, worker):
    async def read():
        async with fleet.open(COMPLETIONS, body | {"stream": True}) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    chunks.append(json.loads(line.removeprefix(b"data: ")))

    fleet, chunks, pids = servers.start("up", tiny), [], []
    body = GREEDY | USAGE | {"prompt": random_tokens(100), "max_tokens": 100_000}
    decode, reading = fleet.worker("decode"), asyncio.create_task(read())
    while len(pids) < 3:  # Each process adds to the stream, and all but the last are then killed.
        if pids:
            psutil.Process(pids[-1]).kill()
        entry = await entry_of(fleet, decode, lambda entry: entry["pid"] not in pids)
        pids.append(entry["pid"])
        goal = len(chunks) + 100
        while len(chunks) < goal:
            assert not reading.done(), chunks[-1:]
            await asyncio.sleep(0.01)
    reading.cancel()
    expected = await worker.stream(COMPLETIONS, body | {"max_tokens": len(chunks) + 1})
    assert by_sample(chunks) == by_sample(expected[: len(chunks)])
    assert "signal 9. It restarts in 1 s" in fleet.log
    assert "signal 9. It restarts in 2 s" in fleet.log
    assert len(children_of(fleet.process.pid)) == 3


async def test_the_wait_for_a_worker_has_a_deadline(servers):
    router = servers.start("router", "--prefiller-ports", "--decoder-ports", "--worker-wait", 0.5)
    assert router.url
    sent = time.monotonic()
    assert (await router.call(COMPLETIONS, {"prompt": [5]}))[0] == 503
    assert time.monotonic() - sent >= 0.5


async def test_chaos(servers, tiny):
    pauses = await chaos.run(servers, tiny, faults=6, seed=0)
    assert len(pauses) == 7
