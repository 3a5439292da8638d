"""A worker's routes. Those that run the engine are in generation.py."""

import secrets
import time

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.shared.http.server import json_response, read_body
from baton.shared.protocol import activity, routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.requests import ChatRequest, CompletionRequest, DetokenizeRequest
from baton.shared.server.generation import Generation
from baton.shared.server.prompts import Request


class WorkerApi:
    def __init__(self, generation: Generation, pid: int | None) -> None:
        """`pid` is for the router to show."""
        self._generation = generation
        self._engine, self._prompts = generation.engine, generation.prompts
        self._served, self._roles = generation.served, generation.roles
        self._created = int(time.time())
        self._status = routed.Status(
            instance=secrets.token_hex(8),
            fingerprint=f"{self._engine.fingerprint.weights} {self._engine.fingerprint.precision}",
            produces=bool(self._roles.producer),
            consumes=bool(self._roles.consumer),
            pid=pid,
        )

    def routes(self) -> list[web.RouteDef]:
        return [
            *self._generation.routes(),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/v1/models", self._models),
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get(activity.ROUTE, self._activity),
            web.delete("/leases/{lease}", self._end_lease),
        ]

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_body(http)
        with self._generation.admission.admit():
            kind: type[Request] = ChatRequest if "messages" in body else CompletionRequest
            tokens, *others = await self._prompts.tokens(self._served.parse(body, kind))
        if others:
            raise ApiError("prompt must be one prompt. Send a request for each.", "prompt")
        limit = self._engine.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _detokenize(self, http: web.Request) -> web.Response:
        request = self._served.parse(await read_body(http), DetokenizeRequest)
        with self._generation.admission.admit():
            return json_response({"prompt": await self._prompts.text(request.tokens)})

    async def _models(self, http: web.Request) -> web.Response:
        if self._engine.failure:
            raise self._engine.failure
        card = {"object": "model", "created": self._created, "owned_by": "baton"}
        card |= {"root": self._served.root, "max_model_len": self._engine.max_model_len}
        data = [{"id": name} | card for name in self._served.names]
        response = json_response({"object": "list", "data": data})
        status = msgspec.structs.replace(self._status, draining=self._generation.admission.draining)
        response.headers[routed.STATUS_HEADER] = msgspec.json.encode(status).decode()
        return response

    async def _health(self, http: web.Request) -> web.Response:
        if self._engine.failure:
            raise self._engine.failure
        self._generation.admission.check_open()
        return web.Response()

    async def _metrics(self, http: web.Request) -> web.Response:
        body = generate_latest(self._engine.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _activity(self, http: web.Request) -> web.Response:
        engine = self._engine
        requests = [timeline.phases(name) for name, timeline in self._generation.recent]
        loads = engine.executor.expert_loads().tolist()
        return json_response(
            activity.Activity(engine.running, engine.waiting, engine.kv_usage, requests, loads)
        )

    async def _end_lease(self, http: web.Request) -> web.Response:
        if self._roles.producer:
            self._roles.producer.end_lease(http.match_info["lease"])
        return web.Response(status=204)
