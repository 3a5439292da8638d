"""Many ordinary requests that come, or are refused, at the same moment."""

import asyncio
import contextlib
import gc
import math
import selectors
import socket
import weakref
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from baton.router.fleet import Fleet
from baton.router.metrics import RouterMetrics
from baton.router.options import RouterOptions
from baton.router.retries import Retries
from baton.router.worker import Worker, WorkerBusyError
from baton.shared.http import bodies, connections, event_loop, server
from baton.shared.protocol import pacing
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.pacing import pause


def client_of(handler):
    app = server._new_app(server.HttpOptions())
    app.router.add_post("/", handler)
    return TestClient(TestServer(app))


@pytest.mark.parametrize(("characters", "most"), [(100, 8), (15_000, 1)])
async def test_bodies_that_arrive_together_are_handled_over_many_turns(
    monkeypatch, characters, most
):
    # A parse that the system interrupts would otherwise pause, and end in a later turn.
    monkeypatch.setattr(pacing, "SLICE_SECONDS", math.inf)
    turn, handled, arrived = 0, Counter(), asyncio.Barrier(60)

    async def handle(request):
        await request.content.wait_eof()
        await arrived.wait()
        await bodies.read_body(request)
        handled[turn] += 1
        return web.Response()

    async with client_of(handle) as client:
        body = {"prompt": "a" * characters}
        replies = asyncio.gather(*(client.post("/", json=body) for _ in range(60)))
        while not replies.done():
            turn += 1
            await asyncio.sleep(0)
    assert handled.total() == 60
    assert max(handled.values()) <= most


def test_sockets_that_stay_ready_are_reported_in_rotation(monkeypatch):
    monkeypatch.setattr(event_loop, "SOCKETS_A_TURN", 4)
    with event_loop.RotatingSelector() as selector, contextlib.ExitStack() as stack:
        for _ in range(5):
            for end in socket.socketpair():
                selector.register(stack.enter_context(end), selectors.EVENT_WRITE)
        reports = [[key.fd for key, _ in selector.select(0)] for _ in range(5)]
        assert [len(report) for report in reports] == [4] * 5
        assert [fd for report in reports for fd in report] == 2 * sorted(selector.get_map())


async def test_new_connections_do_not_wait_for_long_work():
    waiting = [asyncio.create_task(pause()) for _ in range(500)]
    with server.listen("127.0.0.1", 0) as listener, contextlib.ExitStack() as stack:
        for _ in range(60):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        http = web.Server(None)
        accepting = asyncio.create_task(connections.accept(listener, http, 60))
        while len(http.connections) < 60:
            await asyncio.sleep(0)
        left = sum(not task.done() for task in waiting)
        accepting.cancel()
        await asyncio.wait([accepting, *waiting])
    await http.shutdown()
    assert left > 400


class Held:
    """It stands for a request's body."""


async def refuse(body):
    raise ApiError("Too much.", status=429)


async def find_every_worker_full(body):
    async def attempt(worker):
        raise WorkerBusyError(worker, f"has no room for {body}")

    fleet = Fleet(None, None, RouterOptions())
    fleet.workers[Worker("", "decode", healthy=True)] = None
    await Retries(fleet, RouterMetrics(fleet)).run(attempt)


@pytest.mark.parametrize("work", [refuse, find_every_worker_full])
async def test_a_refused_request_is_freed_without_the_garbage_collector(work):
    """A crowded server postpones full collections, and that is when it refuses requests."""
    bodies = weakref.WeakSet()

    async def handle(request):
        bodies.add(body := Held())
        await work(body)

    gc.disable()
    try:
        async with client_of(handle) as client:
            assert (await client.post("/")).status == 429
        assert not bodies
    finally:
        gc.enable()
