"""A worker's routes that say what it serves and how it is doing."""

import secrets

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.shared.dialects.dialect import Json
from baton.shared.generation.core import Core
from baton.shared.http.admission import Admission
from baton.shared.http.replies import json_response
from baton.shared.protocol import activity, routed
from baton.shared.worker.model_cards import model_list
from baton.shared.worker.roles import Roles


class StatusApi:
    def __init__(
        self,
        core: Core,
        roles: Roles,
        admission: Admission,
        pid: int | None,
    ) -> None:
        """The router shows `pid`, if there is one."""
        self._engine, self._identity, self._control = core.engine, core.identity, core.control
        self._admission = admission
        self._planner = core.planner
        self._describe()
        self._status = routed.Status(
            instance=secrets.token_hex(8),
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
        response = json_response(self._models_now())
        status = msgspec.structs.replace(
            self._status,
            instance=f"{self._status.instance}.{self._control.updates}",
            fingerprint=self._identity.fingerprint,
            parts=self._identity.parts,
            draining=self._admission.draining or self._control.gate.refuses,
            paused=bool(self._control.gate.paused) and not self._admission.draining,
        )
        response.headers[routed.STATUS_HEADER] = msgspec.json.encode(status).decode()
        return response

    async def _model(self, http: web.Request) -> web.Response:
        name = self._planner.model_name(http.match_info["name"])
        cards = self._models_now()["data"]
        return json_response(next(card for card in cards if card["id"] == name))

    def _describe(self) -> None:
        self._root = self._control.origin
        self._list = model_list(self._identity.names, self._root, self._engine.max_model_len)

    def _models_now(self) -> Json:
        if self._root != self._control.origin:
            self._describe()
        return self._list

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
        layers, name = engine.model.decoder.expert_layers, self._list["first_id"]
        loads = engine.executor.expert_loads().tolist()
        return json_response(
            activity.Activity(engine.running, engine.waiting, engine.kv_usage, loads, layers, name)
        )
