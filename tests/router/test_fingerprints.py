"""A fleet whose workers differ says so, and never mixes them in one answer."""

import functools

import msgspec
import pytest
from aiohttp import web

from baton.shared.protocol import routed
from tests.support.models import random_tokens
from tests.support.servers import CHAT, COMPLETIONS, GREEDY
from tests.support.stand_in import entry_of, joined, standing_in_for

PROMPT = random_tokens(50)
RECEIVED = "baton:kv_received_tokens_total"
GENERATE = routed.GENERATE + COMPLETIONS


@pytest.fixture(scope="module")
def workers(module_servers, tiny, tiny_of):
    """The usual worker, one with other weights, and one with other sampling defaults."""
    return [
        module_servers.worker(tiny, "kv_both"),
        module_servers.worker(tiny_of("granitemoe", 1), "kv_both"),
        module_servers.worker(tiny, "kv_both", "--override-generation-config.top_k=3"),
    ]


@pytest.fixture(scope="module")
def router(module_servers):
    return module_servers.start("router", "--decoder-ports", "--policy", "round_robin")


@pytest.fixture(scope="module")
def strict(module_servers):
    return module_servers.start("router", "--decoder-ports", "--require-same-fingerprint")


async def answer_of(server, **fields):
    reply = await server.complete(PROMPT, **fields)
    return reply["system_fingerprint"], reply["choices"]


async def test_every_reply_and_chunk_names_its_workers_fingerprint(router, workers):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    short = {"max_tokens": 3, "stream_options": {"include_usage": True}}
    async with joined(router, decode=workers[:1]):
        replies = [await router.ok(CHAT, chat | {"max_tokens": 1}), await router.complete([5])]
        replies += await router.stream(CHAT, chat | short)
        replies += await router.stream(COMPLETIONS, {"prompt": [5]} | short)
        shown = await entry_of(router, workers[0])
    assert {reply["system_fingerprint"] for reply in replies} == {shown["fingerprint"]}
    assert shown["differs_in"] == []


async def test_unlike_workers_are_shown_and_each_answer_is_wholly_one_kinds(router, workers):
    usual, other, with_defaults = workers
    expected = dict([await answer_of(usual), await answer_of(other)])
    before = [await each.metric(RECEIVED) for each in (usual, other)]
    async with joined(router, decode=[usual, other], prefill=[with_defaults]):
        answers = [await answer_of(router, cache_salt=f"mixed {turn}") for turn in range(2)]
        assert [each["differs_in"] for each in await router.ok("/workers")] == [["weights"]] * 3
        assert await router.metric("baton:handoff_failures_total") == 0
    assert len(expected) == 2
    assert dict(answers) == expected
    assert [await each.metric(RECEIVED) for each in (usual, other)] == [before[0] + 49, before[1]]
    assert f"decode worker at {other.url} differs from other workers in its weights" in router.log


async def test_a_whole_reply_fails_over_within_its_fingerprint_only(router, workers):
    async def die(request):
        request.transport.abort()
        return web.Response()

    usual, other, _ = workers
    async with standing_in_for(usual) as dying:
        dying.replies[GENERATE] = die
        async with joined(router, decode=[dying, other, usual]):
            assert await answer_of(router) == await answer_of(usual)
        async with joined(router, decode=[dying, other]):
            status, reply = await router.call(COMPLETIONS, {"prompt": PROMPT})
    assert status == 503
    assert f"{other.url}: it has another fingerprint" in reply["error"]["message"]


async def test_a_task_that_was_only_turned_away_is_planned_anew(router, workers):
    usual, other, with_defaults = workers
    async with standing_in_for(usual) as restarting:
        restarting.replies[GENERATE] = functools.partial(restarting.pass_on, worker=with_defaults)
        async with joined(router, decode=[restarting, other]):
            assert await answer_of(router) == await answer_of(other)
        assert f"{restarting.url} has restarted with another fingerprint" in router.log


async def test_a_worker_that_comes_back_changed_is_reported(router, workers):
    async with standing_in_for(workers[0]) as worker, joined(router, decode=[worker]):
        before = (await entry_of(router, worker))["fingerprint"]
        worker.worker = workers[1]
        await entry_of(router, worker, lambda entry: entry["fingerprint"] != before)
    assert f"{worker.url} has come back with a change in its weights" in router.log


async def test_a_worker_refuses_a_task_from_another_fingerprint(workers):
    usual, other, with_defaults = workers
    async with usual.open(routed.PREPARE + COMPLETIONS, GREEDY | {"prompt": PROMPT}) as reply:
        task = routed.decode(await reply.read(), routed.Prepared).task
    half = routed.kv_half(task.fingerprint)
    for path, body, statuses in [
        (routed.LOOKUP, task, [200, 409, 409]),
        (GENERATE, routed.Assignment(task), [200, 409, 409]),
        (
            routed.LEASES,
            msgspec.structs.replace(task.for_prefill(0), fingerprint=half),
            [200, 409, 200],
        ),
    ]:
        for worker, status in zip((usual, other, with_defaults), statuses, strict=True):
            async with worker.open(path, data=msgspec.msgpack.encode(body)) as reply:
                assert reply.status == status


async def test_the_flag_refuses_a_worker_for_what_its_role_would_change(strict, workers):
    usual, other, with_defaults = workers
    async with joined(strict, decode=[usual]):
        for worker, role, part in [
            (other, "decode", "weights"),
            (other, "prefill", "weights"),
            (with_defaults, "decode", "sampling defaults"),
        ]:
            status, reply = await strict.call("/workers", {"url": worker.url, "role": role})
            assert (status, f"in its {part}." in reply["error"]["message"]) == (409, True)
        async with joined(strict, prefill=[with_defaults]):
            route = f"/workers/127.0.0.1:{with_defaults.port}"
            assert (await strict.call(route, {"role": "decode"}, method="PATCH"))[0] == 409
            assert [each["differs_in"] for each in await strict.ok("/workers")] == [[], []]
    async with joined(strict, decode=[other]):  # An empty fleet takes any worker.
        assert await answer_of(strict) == await answer_of(other)


async def test_the_flag_refuses_a_worker_that_comes_back_changed(strict, workers):
    usual, other, _ = workers
    async with standing_in_for(usual) as worker, joined(strict, decode=[worker]):
        worker.worker = other
        assert (await strict.call(COMPLETIONS, {"prompt": PROMPT}))[0] == 503
        entry = await entry_of(strict, worker, lambda entry: entry["refused"])
        assert (entry["healthy"], entry["problem"]) == (
            False,
            "it differs from the fleet in its weights",
        )
        worker.worker = usual
        await entry_of(strict, worker, lambda entry: entry["healthy"])
        assert await answer_of(strict) == await answer_of(usual)
