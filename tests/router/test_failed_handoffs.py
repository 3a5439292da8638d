"""However a hand-off fails, decode answers alone, and the router tells the true cause."""

import asyncio
import contextlib
import socket

import msgspec
import pytest
from aiohttp import web

from baton.cli.main import build_parser
from baton.cli.router import listed_workers
from baton.router import penalty
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, Ticket
from baton.shared.protocol.routed import GENERATE, LEASES, PREPARE
from tests.support.models import random_tokens
from tests.support.servers import COMPLETIONS
from tests.support.stand_in import entry_of, joined, standing_in_for

PROMPT = random_tokens(50)
FAILURES = "baton:handoff_failures_total"


@pytest.fixture(scope="module")
def worker(module_servers, tiny):
    return module_servers.worker(tiny, "kv_both")


@pytest.fixture(scope="module")
def router(module_servers):
    return module_servers.start("router", "--decoder-ports")


def error(status, message, param=None):
    async def handler(request):
        return web.json_response(ApiError(message, param, status).body(), status=status)

    return handler


def text(body, status=200):
    async def handler(request):
        return web.Response(body=body, status=status)

    return handler


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def stay_silent(request):
    await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def prefilling_by(router, worker, handler):
    async with standing_in_for(worker) as prefill:
        prefill.replies[LEASES] = handler
        async with joined(router, prefill=[prefill], decode=[worker]):
            yield prefill


async def assert_falls_back(router, worker, prefill, cause, **fields):
    """Returns the prefill worker's entry in /workers."""
    before, logged = await router.metric(FAILURES), len(router.log)
    choices = await router.choices(PROMPT, cache_salt=cause, **fields)
    assert choices == await worker.choices(PROMPT, **fields)
    assert await router.metric(FAILURES) == before + 1
    assert f"A hand-off failed. The prefill worker at {prefill.url} {cause}" in router.log[logged:]
    return await entry_of(router, prefill)


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (error(500, "Out of\norder."), "answered with status 500: 'Out of\\norder.'"),
        (error(400, "No role.", FIELD), "answered with status 400: 'No role.'"),
        (text(b"<html>\xff", 502), "answered with status 502"),
        (text(b"\xff garbage\n"), "sent something else in place of a ticket"),
        (text(b"x" * (4 << 20)), "sent something else in place of a ticket"),
        (text(b""), "sent something else in place of a ticket"),
        (hang_up, "failed: its connection broke"),
    ],
)
async def test_a_sick_prefill_worker_is_passed_over_and_named(router, worker, handler, cause):
    async with prefilling_by(router, worker, handler) as prefill:
        assert cause in (await assert_falls_back(router, worker, prefill, cause))["problem"]


@pytest.mark.slow
async def test_a_silent_prefill_worker_is_passed_over_and_named(servers, worker):
    router = servers.start("router", "--decoder-ports", "--health-timeout", 5)
    async with prefilling_by(router, worker, stay_silent) as prefill:
        cause = "sent no ticket within 5 s"
        assert cause in (await assert_falls_back(router, worker, prefill, cause))["problem"]


async def test_a_kv_port_that_does_not_answer_counts_against_its_worker(servers, tiny, router):
    worker = servers.worker(tiny, "kv_both", timeout_seconds=1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ticket = msgspec.json.encode(Ticket(*closed.getsockname(), "0" * 32)) + b"\n"
        async with prefilling_by(router, worker, text(ticket)) as prefill:
            cause = "did not deliver the KV cache: the prefill worker does not answer"
            assert cause in (await assert_falls_back(router, worker, prefill, cause))["problem"]


async def test_a_prompt_that_prefill_declines_is_not_held_against_it(router, worker):
    async with prefilling_by(router, worker, error(400, "Too long.")) as prefill:
        entry = await assert_falls_back(router, worker, prefill, "answered with status 400: 'Too")
    assert (entry["healthy"], entry["problem"]) == (True, None)


async def test_a_sick_worker_is_set_aside_until_it_recovers(router, worker):
    async def lend(request):
        async with worker.open(LEASES, data=await request.read()) as reply:
            await (stream := web.StreamResponse()).prepare(request)
            async for line in reply.content:
                await stream.write(line)
        return stream

    async with prefilling_by(router, worker, error(500, "Sick.")) as prefill:
        skipped = await router.metric("baton:handoffs_skipped_total")
        while (
            await router.metric("baton:handoffs_skipped_total") == skipped
            or ((await entry_of(router, prefill))["healthy"])
        ):
            await router.complete(PROMPT, max_tokens=1)
        prefill.replies[LEASES] = lend
        assert (await entry_of(router, prefill, lambda entry: entry["healthy"]))["problem"]
        received = await worker.metric("baton:kv_received_tokens_total")
        await router.complete(random_tokens(40, "recovered"))
        assert await worker.metric("baton:kv_received_tokens_total") == received + 39
        assert (await entry_of(router, prefill))["problem"] is None


async def test_however_many_prefill_workers_fail_the_request_is_answered(router, worker):
    async with contextlib.AsyncExitStack() as stack:
        sick = [await stack.enter_async_context(standing_in_for(worker)) for _ in range(4)]
        for each in sick:
            each.replies[LEASES] = hang_up
        async with joined(router, prefill=sick, decode=[worker]):
            before = await router.metric(FAILURES)
            assert await router.choices(PROMPT) == await worker.choices(PROMPT)
            assert await router.metric(FAILURES) == before + 2


@pytest.mark.parametrize("call", [PREPARE, GENERATE])
@pytest.mark.parametrize(
    ("handler", "status"), [(error(500, "Sick."), 500), (text(b"<", 504), 502)]
)
async def test_a_sick_decode_worker_is_passed_over_too(router, worker, call, handler, status):
    async with standing_in_for(worker) as sick, joined(router, decode=[sick]):
        sick.replies[call + COMPLETIONS] = handler
        assert (await router.call(COMPLETIONS, {"prompt": PROMPT}))[0] == status
        before, logged = await router.metric("baton:failovers_total"), len(router.log)
        async with joined(router, decode=[worker]):
            assert await router.choices(PROMPT) == await worker.choices(PROMPT)
        assert await router.metric("baton:failovers_total") == before + 1
        assert f"The decode worker at {sick.url} answered with status 50" in router.log[logged:]
        assert "error of its own" in (await entry_of(router, sick))["problem"]
        sick.replies.clear()
        await router.choices(PROMPT)
        assert (await entry_of(router, sick))["problem"] is None


async def test_unreadable_metrics_of_one_worker_leave_the_others(router, worker):
    async with standing_in_for(worker) as odd, joined(router, decode=[odd, worker]):
        odd.replies["/metrics"] = text(b"<p>No metrics here</p>")
        assert await router.metric("vllm:num_requests_running") == 0


async def test_a_request_that_every_worker_fails_is_tried_three_times_only(router, worker):
    async with contextlib.AsyncExitStack() as stack:
        sick = [await stack.enter_async_context(standing_in_for(worker)) for _ in range(4)]
        for each in sick:
            each.replies["/tokenize"] = error(500, "Sick.")
        async with joined(router, decode=sick):
            logged = len(router.log)
            status, reply = await router.call("/tokenize", {"prompt": "Hello"})
    assert (status, reply["error"]["message"]) == (500, "Sick.")
    assert router.log[logged:].count("answered with status 500") == 3


async def test_health_checks_share_no_connection_with_requests(router, worker):
    used = {"/v1/models": set(), "/tokenize": set()}

    async def note(request):
        used[request.path].add(request.transport)
        return await decode.pass_on(request)

    async with standing_in_for(worker) as decode:
        decode.replies = dict.fromkeys(used, note)
        async with joined(router, decode=[decode]):
            await router.ok("/tokenize", {"prompt": "Hello"})
    assert all(used.values()) and set.isdisjoint(*used.values())


def test_a_penalty_doubles_up_to_a_limit_and_ends_with_a_success(monkeypatch):
    def seconds_after_failures():
        began = now[0]
        for _ in range(3):  # Requests that were under way together count once.
            record.impose("sick")
        while record.in_force:
            now[0] += 1
        return now[0] - began

    now, record = [0], penalty.Penalty()
    monkeypatch.setattr(penalty, "monotonic", lambda: now[0])
    assert [seconds_after_failures() for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]
    record.lift()
    assert seconds_after_failures() == 1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["prefill 127.0.0.1:8100", "decode 127.0.0.1:8200"]),
        ("--decoder-ports 8200", ["decode 127.0.0.1:8200"]),
        ("--decoder-hosts a b", ["decode a:8200", "decode b:8200"]),
        ("--decoder-ports", []),
        ("--prefiller-hosts p --decoder-ports 7", ["prefill p:8100", "decode 127.0.0.1:7"]),
        ("--prefiller-ports 7", ["prefill 127.0.0.1:7", "decode 127.0.0.1:8200"]),
    ],
)
def test_flags_for_decode_alone_imply_no_prefill_worker(flags, expected):
    workers = listed_workers(build_parser().parse_args(["router", *flags.split()]))
    assert [f"{worker.role} {worker.id}" for worker in workers] == expected
