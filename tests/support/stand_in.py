"""A worker that is real in all but the replies that a test replaces."""

import asyncio
import contextlib

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from baton.shared.protocol.routed import STATUS_HEADER
from tests.support.servers import Client


class StandIn(Client):
    """Passes calls on to `worker`, whole, unless `replies` has a handler for their path."""

    def __init__(self, worker):
        self.worker = worker
        self.replies = {}

    async def answer(self, request):
        return await self.replies.get(request.path, self.pass_on)(request)

    async def pass_on(self, request, worker=None):
        url, body = (worker or self.worker).url + request.path, await request.read()
        async with aiohttp.request(request.method, url, data=body) as reply:
            names = {STATUS_HEADER, "Content-Type"}
            headers = {name: reply.headers[name] for name in names if name in reply.headers}
            return web.Response(body=await reply.read(), status=reply.status, headers=headers)


@contextlib.asynccontextmanager
async def standing_in_for(worker):
    stand_in = StandIn(worker)
    async with RawTestServer(stand_in.answer) as server:
        stand_in.url = f"http://127.0.0.1:{server.port}"
        yield stand_in


async def entry_of(router, worker, until=lambda entry: True):
    """Returns the worker's entry in /workers, once it meets a condition."""
    async with asyncio.timeout(60):
        while True:
            (entry,) = [each for each in await router.ok("/workers") if each["url"] == worker.url]
            if until(entry):
                return entry
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def joined(router, **workers):
    """Puts a list of workers for each role in the router's fleet, for the time of the block."""
    members = [(role, worker) for role, listed in workers.items() for worker in listed]
    try:
        for role, worker in members:
            assert (await router.call("/workers", {"url": worker.url, "role": role}))[0] == 201
            await entry_of(router, worker, lambda entry: entry["healthy"])
        yield
    finally:
        for _, worker in members:
            await router.call(f"/workers/127.0.0.1:{worker.port}", method="DELETE")
