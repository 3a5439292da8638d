"""A worker's routes that convert between text and tokens, as vLLM's do."""

from dataclasses import dataclass

from aiohttp import web
from msgspec import Struct

from baton.shared.dialects import chat, completions, openai_request
from baton.shared.generation.core import Core
from baton.shared.http.admission import Admission
from baton.shared.http.server import json_response, read_body
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import TokenId


class DetokenizeBody(Struct, frozen=True):
    tokens: list[TokenId]
    model: str | None = None


@dataclass(frozen=True)
class TokenizerApi:
    core: Core
    admission: Admission

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/tokenize", self._tokenize), web.post("/detokenize", self._detokenize)]

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_body(http)
        with self.admission.admit():
            asked = chat.read(body) if "messages" in body else completions.read(body)
            self.core.planner.model_name(asked.model)
            prompt, *others = await self.core.text.encode(asked.inputs())
        if others:
            raise ApiError("prompt must be one prompt. Send a request for each.", "prompt")
        tokens, limit = prompt.tokens, self.core.engine.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _detokenize(self, http: web.Request) -> web.Response:
        asked = openai_request.read(await read_body(http), DetokenizeBody, completions.UNSUPPORTED)
        self.core.planner.model_name(asked.model)
        with self.admission.admit():
            return json_response({"prompt": await self.core.text.decode(asked.tokens)})
