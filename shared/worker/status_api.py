"""A worker's routes that say what it serves and how it is doing."""

import secrets

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.shared.generation.core import Core
from baton.shared.http.admission import Admission
from baton.shared.http.server import json_response
from baton.shared.protocol import activity, routed
from baton.shared.worker.model_cards import model_list
from baton.shared.worker.responder import Responder
from baton.shared.worker.roles import Roles


class StatusApi:
    def __init__(
        self,
        core: Core,
        roles: Roles,
        admission: Admission,
        responder: Responder,
        root: str,
        pid: int | None,
    ) -> None:
        """`root` is the model's hub id or folder. The router shows `pid`, if there is one."""
        self._engine = engine = core.engine
        self._admission = admission
        self._responder = responder
        self._planner = core.planner
        self._list = model_list(core.identity.names, root, engine.max_model_len)
        self._status = routed.Status(
            instance=secrets.token_hex(8),
            fingerprint=core.identity.fingerprint,
            parts=core.identity.parts,
            produces=bool(roles.producer),
            consumes=bool(roles.consumer),
            pid=pid,
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get(activity.ROUTE, self._activity),
        ]

    async def _models(self, http: web.Request) -> web.Response:
        if self._engine.failure:
            raise self._engine.failure
        response = json_response(self._list)
        status = msgspec.structs.replace(self._status, draining=self._admission.draining)
        response.headers[routed.STATUS_HEADER] = msgspec.json.encode(status).decode()
        return response

    async def _model(self, http: web.Request) -> web.Response:
        name = self._planner.model_name(http.match_info["name"])
        return json_response(next(card for card in self._list["data"] if card["id"] == name))

    async def _health(self, http: web.Request) -> web.Response:
        if self._engine.failure:
            raise self._engine.failure
        self._admission.check_open()
        return web.Response()

    async def _metrics(self, http: web.Request) -> web.Response:
        body = generate_latest(self._engine.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _activity(self, http: web.Request) -> web.Response:
        engine = self._engine
        requests = [timeline.phases(name) for name, timeline in self._responder.recent]
        loads = engine.executor.expert_loads().tolist()
        return json_response(
            activity.Activity(engine.running, engine.waiting, engine.kv_usage, requests, loads)
        )
