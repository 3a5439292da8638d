"""A worker's routes that convert between text and tokens, as vLLM's do."""

from dataclasses import dataclass
from functools import partial

from aiohttp import web
from msgspec import Struct

from baton.shared.dialects import chat, completions, openai_request
from baton.shared.dialects.dialect import Dialect, Json
from baton.shared.dialects.long_json import encode_in_steps
from baton.shared.dialects.registry import COUNTERS
from baton.shared.generation.checks import check_inputs
from baton.shared.generation.core import Core
from baton.shared.generation.truncation import truncated
from baton.shared.http.admission import Admission, Hold
from baton.shared.http.bodies import read_body
from baton.shared.http.replies import json_response, send_whole
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import TokenId
from baton.shared.protocol.pacing import paced
from baton.shared.protocol.request import PromptInputs


class DetokenizeBody(Struct, frozen=True):
    tokens: list[TokenId]
    model: str | None = None


@dataclass(frozen=True)
class TokenizerApi:
    core: Core
    admission: Admission
    send_timeout: float

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._describe),
            *(web.post(route, partial(self._count, *each)) for route, each in COUNTERS.items()),
        ]

    async def _tokenize(self, http: web.Request) -> web.StreamResponse:
        with self.admission.admit() as hold:
            body = await read_body(http, hold)
            asked = chat.read(body) if "messages" in body else completions.read(body)
            max_tokens = asked.max_completion_tokens or asked.max_tokens
            tokens = await self._tokens(asked.inputs(), asked.model, max_tokens, hold)
            limit = self.core.engine.max_model_len
            counted = {"count": len(tokens), "max_model_len": limit, "tokens": tokens}
            return await self._send(http, counted)

    async def _count(self, dialect: Dialect, head: Json, http: web.Request) -> web.StreamResponse:
        with self.admission.admit() as hold:
            request = dialect.parse(await read_body(http, hold))
            tokens = await self._tokens(
                request.inputs, request.model, request.sampling.max_tokens, hold
            )
            return json_response(head | {"input_tokens": len(tokens)})

    async def _tokens(
        self, inputs: PromptInputs, model: str | None, max_tokens: int | None, hold: Hold
    ) -> list[int]:
        self.core.planner.model_name(model)
        check_inputs(inputs)
        if len(inputs.prompts) > 1:
            raise ApiError("prompt must be one prompt. Send a request for each.", "prompt")
        # The tokens have yet to be counted. Most text has at least two bytes for each.
        hold.need(prompt_tokens=hold.drawn.get("body_bytes", 0) // 2)
        text, room = self.core.text, self.core.engine.max_model_len - (max_tokens or 1)
        (prompt,) = await text.encode(await truncated(inputs, text, room))
        return prompt.tokens

    async def _describe(self, http: web.Request) -> web.Response:
        """The keys are those of a tokenizer_config.json. None of them tells a path."""
        text = self.core.text
        pretrained, source = text.tokenizer.pretrained, text.template.sources[0]
        described = pretrained.special_tokens_map | {
            "tokenizer_class": type(pretrained).__name__,
            "model_max_length": self.core.engine.max_model_len,
            "add_bos_token": pretrained.bos_token_id in text.tokenizer.frame.before,
        }
        is_jinja = "{" in source  # A chat encoding that Baton writes itself has only a name.
        return json_response(described | ({"chat_template": source} if is_jinja else {}))

    async def _detokenize(self, http: web.Request) -> web.StreamResponse:
        with self.admission.admit() as hold:
            body = await read_body(http, hold)
            asked = openai_request.read(body, DetokenizeBody, completions.UNSUPPORTED)
            self.core.planner.model_name(asked.model)
            hold.need(prompt_tokens=len(asked.tokens))
            return await self._send(http, {"prompt": await self.core.text.decode(asked.tokens)})

    async def _send(self, http: web.Request, payload: object) -> web.StreamResponse:
        return await send_whole(http, await paced(encode_in_steps(payload)), self.send_timeout)
