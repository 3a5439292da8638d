"""A worker's routes."""

import time
from dataclasses import dataclass
from functools import partial

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.protocol import handoff
from baton.shared.protocol.body import Body
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.replies import (
    DONE,
    ChatReply,
    CompletionReply,
    Json,
    Reply,
    event,
    usage,
)
from baton.shared.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    R,
    StreamOptions,
    parse_request,
)
from baton.shared.protocol.sampling import Output
from baton.shared.server.http import EventStream, HttpOptions, json_response, new_app, read_body
from baton.shared.server.prompts import Prompts
from baton.shared.server.roles import Roles


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    root: str


@dataclass(frozen=True)
class WorkerApi:
    engine: Engine
    prompts: Prompts
    roles: Roles
    served: ServedModel
    options: HttpOptions

    def app(self) -> web.Application:
        app = new_app(self.options)
        app.add_routes(
            [
                web.post("/v1/completions", self._completions),
                web.post("/v1/chat/completions", self._chat),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.get("/v1/models", partial(self._models, created=int(time.time()))),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.delete("/leases/{lease}", self._end_lease),
            ]
        )
        return app

    def _parse(self, body: Body, kind: type[R]) -> R:
        request = parse_request(body, kind)
        if request.model and request.model not in self.served.names:
            served = ", ".join(self.served.names)
            message = f"The model {request.model[:200]!r} does not exist. This server has {served}."
            raise ApiError(message, "model", status=404)
        return request

    async def _completions(self, http: web.Request) -> web.StreamResponse:
        request = self._parse(await read_body(http), CompletionRequest)
        return await self._generate(http, request, CompletionReply)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        request = self._parse(await read_body(http), ChatRequest)
        return await self._generate(http, request, ChatReply)

    async def _generate(
        self, http: web.Request, request: CompletionRequest | ChatRequest, kind: type[Reply]
    ) -> web.StreamResponse:
        transfer = handoff.parse_handoff(request.kv_transfer_params)
        order = transfer if isinstance(transfer, handoff.PrefillOrder) else None
        tokenizer = self.prompts.tokenizer
        with await self._job(request, order) as job:
            self.roles.start(job, transfer, http.get_extra_info("sockname")[0])
            prompt_ids = job.prompt if request.return_token_ids else None
            reply = kind(request.model or self.served.names[0], tokenizer.token_bytes, prompt_ids)
            if request.stream and not order:
                stream = EventStream(http, self.options.send_timeout)
                return await _stream(job, reply, request.stream_options, stream)
            return json_response(await _whole(job, reply))

    async def _job(
        self, request: CompletionRequest | ChatRequest, order: handoff.PrefillOrder | None
    ) -> Job:
        context, samples = self.engine.max_model_len, request.n
        prompt = await self.prompts.tokens(request, context)
        if order:
            if order.decoder_max_model_len:  # Our router sends the whole request, to be checked.
                self.prompts.params(request, len(prompt), order.decoder_max_model_len)
            request = msgspec.structs.replace(request, max_completion_tokens=1, min_tokens=0)
            samples = 1
        params = self.prompts.params(request, len(prompt), context)
        return Job(self.engine, self.prompts.tokenizer, prompt, params, samples, request.cache_salt)

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await read_body(http)
        if "messages" in body:
            tokens = await self.prompts.tokens(self._parse(body, ChatRequest))
        else:
            tokens = await self.prompts.tokens(self._parse(body, CompletionRequest))
        limit = self.engine.max_model_len
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _detokenize(self, http: web.Request) -> web.Response:
        request = self._parse(await read_body(http), DetokenizeRequest)
        return json_response({"prompt": await self.prompts.text(request.tokens)})

    async def _models(self, http: web.Request, created: int) -> web.Response:
        await self._health(http)  # The router probes this route.
        card = {"object": "model", "created": created, "owned_by": "baton"}
        card |= {"root": self.served.root, "max_model_len": self.engine.max_model_len}
        data = [{"id": name} | card for name in self.served.names]
        return json_response({"object": "list", "data": data})

    async def _health(self, http: web.Request) -> web.Response:
        if self.engine.failure:
            raise self.engine.failure
        return web.Response()

    async def _metrics(self, http: web.Request) -> web.Response:
        body = generate_latest(self.engine.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _end_lease(self, http: web.Request) -> web.Response:
        if self.roles.producer:
            self.roles.producer.end_lease(http.match_info["lease"])
        return web.Response(status=204)


def _usage(job: Job) -> Json:
    return {"usage": usage(len(job.prompt), job.generated, job.cached_tokens)}


async def _whole(job: Job, reply: Reply) -> Json:
    samples: list[list[Output]] = [[] for _ in range(job.samples)]
    async for output in job:
        samples[output.index].append(output)
    return reply.whole(samples) | _usage(job) | ({handoff.FIELD: job.ticket} if job.ticket else {})


async def _stream(
    job: Job, reply: Reply, options: StreamOptions, stream: EventStream
) -> web.StreamResponse:
    """The headers wait for the first token, so an earlier failure still gets its own status."""
    try:
        async for output in job:
            running_usage = _usage(job) if options.continuous_usage_stats else {}
            await stream.send(event(reply.chunk(output) | running_usage))
        ending = event(reply.chunk() | _usage(job)) if options.include_usage else b""
    except ApiError as error:
        if not stream.response.prepared:
            raise
        ending = event(error.body())
    await stream.send(ending + DONE)
    return stream.response
