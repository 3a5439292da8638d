"""The routes with which a router changes a worker's weights in two steps."""

from dataclasses import dataclass

from aiohttp import web

from baton.shared.generation.control import Control
from baton.shared.http.access import admin
from baton.shared.http.bodies import read_body
from baton.shared.http.control_api import STAGED, Update, Weights
from baton.shared.http.replies import json_response
from baton.shared.protocol.body import convert


@dataclass(frozen=True)
class StagingApi:
    control: Control

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(STAGED, admin(self._stage)),
            web.put(STAGED, admin(self._switch)),
            web.delete(STAGED, admin(self._discard)),
        ]

    async def _stage(self, http: web.Request) -> web.Response:
        asked = convert(await read_body(http), Update)
        return json_response(Weights(await self.control.stage(asked.model_path)))

    async def _switch(self, http: web.Request) -> web.Response:
        await self.control.switch(convert(await read_body(http), Weights).digest)
        return web.Response(status=204)

    async def _discard(self, http: web.Request) -> web.Response:
        await self.control.discard()
        return web.Response(status=204)
