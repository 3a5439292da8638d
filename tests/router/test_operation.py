"""Changing a fleet while it serves."""

import asyncio
import re
import signal

import pytest

from tests.support.models import random_tokens
from tests.support.proxy import held_wire, ticket_for
from tests.support.servers import COMPLETIONS, GREEDY, wait_for

RUNNING, GENERATED = "vllm:num_requests_running", "vllm:generation_tokens_total"
LONG = {"prompt": random_tokens(80), "max_tokens": 1000}


@pytest.fixture(scope="module")
def workers(module_servers, tiny):
    return [module_servers.worker(tiny, "kv_both") for _ in range(2)]


@pytest.fixture(scope="module")
def expected(workers):
    return asyncio.run(workers[0].choices(**LONG, cache_salt="apart"))


def route(worker):
    return f"/workers/127.0.0.1:{worker.port}"


async def add(router, worker, role):
    assert (await router.call("/workers", {"url": worker.url, "role": role}))[0] == 201
    while not all(each["healthy"] for each in await router.ok("/workers")):
        await asyncio.sleep(0.02)


@pytest.fixture
async def wires(workers):
    async with held_wire(workers[0]) as first, held_wire(workers[1]) as second:
        yield first, second


async def test_workers_are_added_drained_switched_and_removed(servers, wires, expected):
    router, (first, second) = servers.start("router", "--prefiller-ports", "--decoder-ports"), wires
    assert (await router.call("/health"))[0] == 503
    await add(router, first, "decode")
    before = await first.metric(GENERATED)
    request = asyncio.create_task(router.choices(**LONG))  # With no prefill, decode serves alone.
    await first.until_above(GENERATED, before)
    second.flowing.set()
    await add(router, second, "decode")
    drained = await router.ok(route(first), {"draining": True}, method="PATCH")
    assert (drained["draining"], drained["requests"]) == (True, 1)
    await router.complete(LONG["prompt"], max_tokens=7)
    assert await second.metric(GENERATED) == 7
    first.flowing.set()
    assert await request == expected
    assert await router.metric("baton:failovers_total") == 0

    await router.ok(route(first), {"role": "prefill", "draining": False}, method="PATCH")
    await router.complete(random_tokens(100))
    assert await second.metric("baton:kv_received_tokens_total") == 99

    await router.ok(route(first), {"role": "decode"}, method="PATCH")
    before = {wire: await wire.metric(GENERATED) for wire in wires}
    for wire in wires:
        wire.flowing.clear()
    request = asyncio.create_task(router.choices(**LONG))
    while not (busy := [wire for wire in wires if await wire.metric(GENERATED) > before[wire]]):
        await asyncio.sleep(0.01)
    assert (await router.call(route(busy[0]), method="DELETE"))[0] == 204
    for wire in wires:
        wire.flowing.set()
    assert await request == expected
    assert await router.metric("baton:failovers_total") == 1
    assert len(router.workers()) == 1
    await busy[0].until_empty()


async def test_a_wrong_change_is_refused_by_name(servers, workers, tiny):
    consumer = servers.worker(tiny, "kv_consumer")
    router = servers.router(workers[0], consumer)
    for method, path, body, status, named in [
        ("POST", "/workers", {"url": consumer.url, "role": "decode"}, 409, "already"),
        ("POST", "/workers", {"url": "file:///etc/hosts", "role": "decode"}, 400, "url"),
        ("POST", "/workers", {"url": "http://127.0.0.1:99999", "role": "decode"}, 400, "port"),
        ("POST", "/workers", {"url": consumer.url, "role": "both"}, 400, "role"),
        ("PATCH", route(consumer), {"role": "prefill"}, 409, "kv_both"),
        ("PATCH", route(consumer), {"drain": True}, 400, "drain"),
        ("DELETE", "/workers/nobody:1", None, 404, "nobody:1"),
    ]:
        got, reply = await router.call(path, body, method=method)
        assert (got, named in reply["error"]["message"]) == (status, True)


async def test_sigterm_lets_a_worker_finish_its_requests_and_leases(
    servers, tiny, workers, expected
):
    worker = servers.worker(tiny, "kv_both")
    ticket = await ticket_for(worker, random_tokens(30))
    before = await worker.metric(GENERATED)
    request = asyncio.create_task(worker.choices(**LONG))
    await worker.until_above(GENERATED, before)
    worker.process.terminate()
    while (await worker.call("/health"))[0] == 200:
        await asyncio.sleep(0.01)
    async with worker.open(COMPLETIONS, LONG) as refused:
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert await request == expected
    await workers[0].complete(random_tokens(30), kv_transfer_params=ticket)
    assert await workers[0].metric("baton:kv_transfer_failures_total") == 0
    assert worker.process.wait(10) == 0


@pytest.mark.parametrize("flags", [[], ["--drain-timeout", 0.2]])
async def test_sigterm_drains_a_whole_launch_up_to_a_deadline(servers, tiny, expected, flags):
    fleet = servers.start("up", tiny, *flags)
    body = GREEDY | LONG | ({"max_tokens": 100_000} if flags else {})
    request = asyncio.create_task(fleet.call(COMPLETIONS, body))
    await fleet.worker("decode").until_above(GENERATED, 0)
    fleet.process.send_signal(signal.SIGTERM)
    (outcome,) = await asyncio.gather(request, return_exceptions=True)
    assert isinstance(outcome, Exception) if flags else outcome[1]["choices"] == expected
    assert fleet.process.wait(10) == 0


@pytest.mark.parametrize("limited", ["worker", "router"])
async def test_overload_gets_429_and_passes(servers, tiny, workers, limited):
    if limited == "worker":
        worker = servers.worker(tiny, "kv_both", "--max-num-seqs", 1, "--max-queued-requests", 1)
        router, running = servers.router(workers[0], worker), 1
    else:
        worker = workers[1]
        router, running = servers.router(*workers, flags=["--max-concurrent-requests", 2]), 2
    held = [asyncio.create_task(router.complete([5], max_tokens=100_000)) for _ in range(2)]
    await worker.until(RUNNING, running, 60)  # The router's sums count a hand-off on both workers.
    await worker.until("vllm:num_requests_waiting", 2 - running, 60)
    async with router.open(COMPLETIONS, {"prompt": [5]}) as refused:
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert (await refused.json())["error"]["type"] == "rate_limit_error"
    await router.ok("/health")
    for request in held:
        request.cancel()
    await router.until_empty()
    await router.complete([5])


async def test_one_request_id_runs_through_all_three_logs(servers, workers):
    router = servers.router(*workers)
    for given in ("trace-7 %s", "", "é\t"):
        body, headers = {"prompt": random_tokens(30)}, {"X-Request-Id": given}
        async with router.open(COMPLETIONS, body, headers=headers) as reply:
            name = reply.headers["X-Request-Id"]
        assert name == given if given.startswith("trace") else re.fullmatch("[0-9a-f]{16}", name)
        assert all(f"[{name}] " in server.log for server in (router, workers[1]))
        wait_for(
            lambda name=name: f"[{name}] " in workers[0].log, 60
        )  # No reply waits for prefill.
    quiet = servers.router(*workers, flags=["--disable-log-requests"])
    await quiet.complete([5])
    assert COMPLETIONS in router.log and COMPLETIONS not in quiet.log
