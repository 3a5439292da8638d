"""The router's routes."""

import socket
from collections.abc import Sequence

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from baton.router.fleet import Fleet, Worker
from baton.router.metrics import RouterMetrics
from baton.router.relay import Relay
from baton.shared.protocol.errors import ApiError
from baton.shared.server.http import HttpOptions, json_response, new_app, read_body, serve


class RouterApi:
    def __init__(self, fleet: Fleet, options: HttpOptions) -> None:
        self._fleet = fleet
        self._metrics = RouterMetrics(fleet)
        self._relay = Relay(fleet, self._metrics.failovers, options.send_timeout)
        self.app = new_app(options)
        self.app.add_routes(
            [
                web.post("/v1/completions", self._generate),
                web.post("/v1/chat/completions", self._generate),
                web.post("/tokenize", self._forward),
                web.post("/detokenize", self._forward),
                web.get("/v1/models", self._forward),
                web.get("/health", self._health),
                web.get("/healthcheck", self._healthcheck),
                web.get("/workers", self._workers),
                web.get("/metrics", self._scrape),
            ]
        )

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        return await self._relay.generate(request, await read_body(request))

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request) if request.method == "POST" else None
        return await self._relay.forward(request, body)

    async def _health(self, request: web.Request) -> web.Response:
        if not self._fleet.healthy("decode"):
            raise ApiError("No decode worker is healthy.", status=503)
        return web.Response()

    async def _healthcheck(self, request: web.Request) -> web.Response:
        prefill, decode = len(self._fleet.healthy("prefill")), len(self._fleet.healthy("decode"))
        counts = {"prefill_instances": prefill, "decode_instances": decode}
        status, code = ("ok", 200) if decode else ("unavailable", 503)
        return json_response({"status": status, **counts}, code)

    async def _workers(self, request: web.Request) -> web.Response:
        return json_response([worker.describe() for worker in self._fleet.workers])

    async def _scrape(self, request: web.Request) -> web.Response:
        body = await self._metrics.render()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def run_router(
    workers: Sequence[Worker], listener: socket.socket, options: HttpOptions
) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        headers={"Authorization": f"Bearer {options.api_key}"} if options.api_key else None,
    ) as session:
        fleet = Fleet(workers, session)
        await serve(RouterApi(fleet, options).app, listener, fleet.watch())
