"""A worker's routes. Those that run the engine are in generation.py."""

import secrets
import time

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.shared.protocol import routed
from baton.shared.protocol.requests import ChatRequest, CompletionRequest, DetokenizeRequest
from baton.shared.server.generation import Generation
from baton.shared.server.http import json_response, read_body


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
            web.delete("/leases/{lease}", self._end_lease),
        ]

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_body(http)
        with self._generation.gate.admit():
            if "messages" in body:
                tokens = await self._prompts.tokens(self._served.parse(body, ChatRequest))
            else:
                tokens = await self._prompts.tokens(self._served.parse(body, CompletionRequest))
        limit = self._engine.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _detokenize(self, http: web.Request) -> web.Response:
        request = self._served.parse(await read_body(http), DetokenizeRequest)
        with self._generation.gate.admit():
            return json_response({"prompt": await self._prompts.text(request.tokens)})

    async def _models(self, http: web.Request) -> web.Response:
        if self._engine.failure:
            raise self._engine.failure
        card = {"object": "model", "created": self._created, "owned_by": "baton"}
        card |= {"root": self._served.root, "max_model_len": self._engine.max_model_len}
        data = [{"id": name} | card for name in self._served.names]
        response = json_response({"object": "list", "data": data})
        status = msgspec.structs.replace(self._status, draining=self._generation.gate.draining)
        response.headers[routed.STATUS_HEADER] = msgspec.json.encode(status).decode()
        return response

    async def _health(self, http: web.Request) -> web.Response:
        if self._engine.failure:
            raise self._engine.failure
        self._generation.gate.check_open()
        return web.Response()

    async def _metrics(self, http: web.Request) -> web.Response:
        body = generate_latest(self._engine.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _end_lease(self, http: web.Request) -> web.Response:
        if self._roles.producer:
            self._roles.producer.end_lease(http.match_info["lease"])
        return web.Response(status=204)
