"""The router's routes for clients, and the server that runs all of its routes."""

import socket
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import quote

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from baton.router.admin import FleetAdmin
from baton.router.affinity import Prefixes, prompt_text
from baton.router.calls import call
from baton.router.control import FleetControl
from baton.router.discovery import Discovery, Service
from baton.router.dispatch import Dispatch
from baton.router.fleet import Fleet
from baton.router.health import connection_trace
from baton.router.journal import Journal
from baton.router.live import FILES, LivePage
from baton.router.metrics import RouterMetrics
from baton.router.options import RouterOptions
from baton.router.relay import Relay, WholeReply
from baton.router.retries import Retries
from baton.router.roster import Roster
from baton.router.worker import Worker
from baton.shared.dialects.dialect import Dialect
from baton.shared.dialects.registry import COUNTERS, DIALECTS
from baton.shared.http.admission import Admission
from baton.shared.http.bodies import read_bytes
from baton.shared.http.control_api import ControlApi
from baton.shared.http.replies import json_response
from baton.shared.http.server import HttpOptions, serve
from baton.shared.protocol.errors import ApiError

_DESCRIPTIONS = "/v1/models", "/v1/models/{name:.+}", "/tokenizer_info"


class RouterApi:
    def __init__(
        self, fleet: Fleet, admission: Admission, http: HttpOptions, metrics: RouterMetrics
    ) -> None:
        self.journal = Journal()
        self.control = FleetControl(fleet, http.access.admin_key)
        self._fleet = fleet
        self._admission = admission
        self._http = http
        self._metrics = metrics

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self._generate, each)) for path, each in DIALECTS.items()),
            *(web.post(path, self._forward) for path in ("/tokenize", "/detokenize", *COUNTERS)),
            *(web.get(path, self._forward) for path in _DESCRIPTIONS),
            web.get("/health", self._health),
            web.get("/healthcheck", self._healthcheck),
            web.get("/metrics", self._scrape),
            *ControlApi(self.control).routes(),
        ]

    async def _generate(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        with self.journal.entry(dialect.route) as entry, self._admission.admit() as hold:
            body = await read_bytes(request, hold=hold)
            prompt = Prefixes(prompt_text(body, dialect.prompt_field))
            retries = Retries(self._fleet, self._metrics, prompt)
            relay = Relay(request, hold, self._http, dialect.stream, entry)
            dispatch = Dispatch(self._fleet, retries, relay, dialect, body)
            return await dispatch.run(self.control.passage())

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        """Passes on a request that any decode worker can answer alone, such as /tokenize."""
        path = request.path
        if name := request.match_info.get("name"):
            if name in (".", ".."):  # In a URL, these would lead to another route of the worker.
                raise ApiError(f"The model {name!r} does not exist.", "model", status=404)
            path = f"/v1/models/{quote(name, safe='', errors='replace')}"

        async def ask(worker: Worker) -> WholeReply:
            async with call(self._fleet.session, worker, path, body) as reply:
                return await WholeReply.of(reply, hold)

        with self._admission.admit() as hold:
            body = await read_bytes(request, hold=hold) if request.method == "POST" else None
            whole = await Retries(self._fleet, self._metrics).run(ask)
            return await whole.send(request, self._http.send_timeout)

    async def _health(self, request: web.Request) -> web.Response:
        self._admission.check_open()
        if not self._fleet.available("decode"):
            raise ApiError("No decode worker is healthy.", status=503)
        return web.Response()

    async def _healthcheck(self, request: web.Request) -> web.Response:
        prefill = len(self._fleet.available("prefill"))
        decode = len(self._fleet.available("decode"))
        counts = {"prefill_instances": prefill, "decode_instances": decode}
        status, code = (
            ("ok", 200) if decode and not self._admission.draining else ("unavailable", 503)
        )
        return json_response({"status": status, **counts}, code)

    async def _scrape(self, request: web.Request) -> web.Response:
        body = await self._metrics.render()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _session(api_key: str | None, *traces: aiohttp.TraceConfig) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=list(traces),
    )


async def run_router(
    workers: Sequence[Worker],
    listener: socket.socket,
    http: HttpOptions,
    options: RouterOptions,
    roster: Roster | None = None,
    services: Sequence[Service] = (),
    model: str = "",
) -> None:
    key = http.access.own_key
    async with _session(key) as session, _session(key, connection_trace()) as probes:
        fleet = Fleet(session, probes, options)
        admission = Admission(options.max_concurrent_requests)
        metrics = RouterMetrics(fleet)
        api = RouterApi(fleet, admission, http, metrics)
        routes = api.routes()
        routes += FleetAdmin(fleet, roster).routes()
        routes += LivePage(fleet, api.journal, admission, api.control.gate, model).routes()
        keyless = (*http.access.keyless_paths, *FILES)
        http = replace(http, access=replace(http.access, keyless_paths=keyless))
        for worker in workers:
            fleet.add(worker)
        try:
            searches = (Discovery(fleet, service).run() for service in services)
            await serve(routes, admission, http, listener, *searches, registry=metrics.registry)
        finally:
            for worker in list(fleet.workers):
                fleet.remove(worker)
