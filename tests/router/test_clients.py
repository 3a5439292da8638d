"""Clients that leave, stall or crowd each other."""

import asyncio
import json
import socket

import pytest

from tests.support.models import random_tokens
from tests.support.servers import COMPLETIONS, GREEDY

ENDLESS = GREEDY | {"prompt": [100], "max_tokens": 100_000, "stream": True}
WAITING, RUNNING = "vllm:num_requests_waiting", "vllm:num_requests_running"
GENERATED = "vllm:generation_tokens_total"


@pytest.fixture(scope="module")
def narrow(module_servers, tiny):
    """One sequence at a time, so that a second one queues."""
    return module_servers.split(tiny, ["--max-num-seqs", 1], ["--max-num-seqs", 1])


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_leaving_while_queued_frees_both_pools(narrow, role):
    worker = getattr(narrow, role)
    async with worker.open(COMPLETIONS, ENDLESS):
        request = asyncio.create_task(narrow.router.complete(random_tokens(100, role)))
        await worker.until(WAITING, 1)
        request.cancel()
        await worker.until(WAITING, 0)
    await narrow.until_empty()


async def test_leaving_during_prefill_stops_the_work(narrow):
    computed = "baton:prefill_computed_tokens_total"
    before = await narrow.prefill.metric(computed)
    request = asyncio.create_task(narrow.router.complete(random_tokens(120_000)))
    await narrow.prefill.until(RUNNING, 1)
    request.cancel()
    await narrow.until_empty()
    assert await narrow.prefill.metric(computed) - before < 120_000


@pytest.mark.parametrize("stream", [True, False])
async def test_leaving_during_decode_stops_the_work(narrow, stream):
    request = asyncio.create_task(narrow.router.call(COMPLETIONS, ENDLESS | {"stream": stream}))
    await narrow.decode.until(RUNNING, 1)
    request.cancel()
    await narrow.until_empty()


async def test_leaving_at_any_moment_frees_both_pools(narrow):
    for delay in range(0, 60, 2):
        prompt = random_tokens(400, delay)
        request = asyncio.create_task(narrow.router.complete(prompt, max_tokens=100_000, n=2))
        await asyncio.sleep(delay / 1000)
        request.cancel()
    await narrow.until_empty()


async def test_two_requests_may_share_a_request_id(narrow):
    async def ask(prompt):
        body = GREEDY | {"prompt": prompt}
        async with narrow.router.open(COMPLETIONS, body, headers={"X-Request-Id": "same"}) as reply:
            assert reply.headers["X-Request-Id"] == "same"
            return (await reply.json())["choices"]

    prompts = [random_tokens(50, seed) for seed in range(2)]
    together = await asyncio.gather(*map(ask, prompts))
    assert together == [await narrow.router.choices(prompt) for prompt in prompts]


async def test_a_small_pool_refuses_what_cannot_fit_and_preempts_the_rest(servers, tiny, narrow):
    small = servers.split(
        tiny, ["--num-gpu-blocks-override", 20], ["--num-gpu-blocks-override", 12]
    )
    prompts = [random_tokens(40, seed) for seed in range(12)]
    crowd = asyncio.gather(*(small.router.choices(prompt, max_tokens=120) for prompt in prompts))
    status, reply = await small.router.call(COMPLETIONS, {"prompt": [9] * 100, "max_tokens": 100})
    assert status == 400
    assert "192" in reply["error"]["message"]
    assert await crowd == [
        await narrow.router.choices(prompt, max_tokens=120) for prompt in prompts
    ]
    assert await small.decode.metric("vllm:num_preemptions_total") > 0
    await small.until_empty()


@pytest.mark.parametrize("through_router", [True, False])
async def test_a_client_that_stops_reading_is_cut_off_and_harms_nobody(
    servers, tiny, through_router
):
    patience = ["--send-timeout", 1]
    worker = servers.worker(tiny, "kv_both", *([] if through_router else patience))
    front = servers.router(worker, worker, flags=patience) if through_router else worker
    expected = await front.choices([7, 8, 9])
    before = await worker.metric(GENERATED)
    body = json.dumps(ENDLESS | {"logprobs": 20, "n": 8}).encode()
    with socket.create_connection(("127.0.0.1", front.port)) as client:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall(head.encode() + body)
        await worker.until_above(GENERATED, before + 8)
        assert await front.choices([7, 8, 9]) == expected
        await worker.until(RUNNING, 0, seconds=60)
        await worker.until_empty()
    assert await worker.metric(GENERATED) < 100_000
