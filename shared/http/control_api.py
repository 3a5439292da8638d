"""The routes with which a trainer drives a worker or a router. docs/training.md describes them."""

from dataclasses import dataclass
from typing import Annotated, Literal, Protocol, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from baton.shared.http import request_log
from baton.shared.http.access import admin
from baton.shared.http.bodies import read_body
from baton.shared.http.replies import json_response
from baton.shared.protocol.body import convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.gate import Gate, PauseMode

T = TypeVar("T")

RESET, PAUSE, RESUME = "/reset_prefix_cache", "/pause", "/resume"
# A router updates its workers in two steps, so that a bad checkpoint changes none of them. POST
# takes an `Update` and DELETE drops it. PUT switches to it, given the `Weights` that POST returned.
STAGED = "/staged_weights"


class Update(Struct, frozen=True):
    """SGLang's fields. Its others change no answer here."""

    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors", "gguf"] = "auto"
    abort_all_requests: bool = False
    keep_pause: bool = False


class Weights(Struct, frozen=True):
    digest: str


class _Reset(Struct):
    reset_external: bool = False


class _Pause(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class Controlled(Protocol):
    gate: Gate

    async def update_weights(self, path: str, abort: bool) -> str:
        """Returns the new fingerprint."""

    async def reset_prefix_cache(self, disk: bool) -> None: ...

    async def pause(self, mode: PauseMode) -> None: ...

    async def resume(self) -> None: ...


@dataclass(frozen=True)
class ControlApi:
    server: Controlled

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/update_weights_from_disk", admin(self._update)),
            web.post(RESET, admin(self._reset)),
            web.post(PAUSE, admin(self._pause)),
            web.post(RESUME, admin(self._resume)),
            web.get("/is_paused", self._is_paused),
        ]

    async def _update(self, http: web.Request) -> web.Response:
        reply: dict[str, object] = {"num_paused_requests": 0}
        try:
            asked = convert(await read_body(http), Update)
            if asked.keep_pause and not self.server.gate.paused:
                raise ApiError("keep_pause needs a paused server. Call /pause first.", "keep_pause")
            new = await self.server.update_weights(asked.model_path, asked.abort_all_requests)
        except ApiError as error:
            request_log.record().note_error(error.status, error.param)
            reply |= {"success": False, "message": str(error)} | error.body()
            return json_response(reply, error.status)
        reply |= {"success": True, "message": "The weights were updated."}
        return json_response(reply | {"system_fingerprint": new})

    async def _reset(self, http: web.Request) -> web.Response:
        await self.server.reset_prefix_cache(_query(http, _Reset).reset_external)
        return json_response({"success": True})

    async def _pause(self, http: web.Request) -> web.Response:
        asked = _query(http, _Pause)
        await self.server.pause(asked.mode)
        if asked.clear_cache:
            await self.server.reset_prefix_cache(False)
        return json_response({"status": "paused"})

    async def _resume(self, http: web.Request) -> web.Response:
        await self.server.resume()
        return json_response({"status": "resumed"})

    async def _is_paused(self, http: web.Request) -> web.Response:
        return json_response({"is_paused": bool(self.server.gate.paused)})


def _query(http: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(http.query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(f"The query is wrong: {str(error)[:200]}.") from None
