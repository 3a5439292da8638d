"""A worker's routes that run the engine."""

import secrets
import time
from dataclasses import dataclass
from functools import partial

import msgspec
from aiohttp import web

from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.protocol import handoff, routed
from baton.shared.protocol.body import convert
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
from baton.shared.protocol.requests import ChatRequest, CompletionRequest, StreamOptions
from baton.shared.protocol.sampling import Output
from baton.shared.server.gate import Gate
from baton.shared.server.http import EventStream, json_response, read_body
from baton.shared.server.prompts import Prompts
from baton.shared.server.request_log import log
from baton.shared.server.roles import Roles
from baton.shared.server.served import ServedModel

Request = CompletionRequest | ChatRequest
_KINDS: dict[str, tuple[type[Request], type[Reply]]] = {
    "/v1/completions": (CompletionRequest, CompletionReply),
    "/v1/chat/completions": (ChatRequest, ChatReply),
}


@dataclass(frozen=True)
class Generation:
    engine: Engine
    prompts: Prompts
    roles: Roles
    served: ServedModel
    gate: Gate
    send_timeout: float

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self._generate, path)) for path in _KINDS),
            *(web.post(routed.PREPARE + path, partial(self._prepare, path)) for path in _KINDS),
            web.post(routed.LEASES, self._lend),
        ]

    async def _read(self, path: str, http: web.Request) -> tuple[Request, routed.Routed | None]:
        request = self.served.parse(await read_body(http), _KINDS[path][0])
        return request, routed.parse_routed(request.kv_transfer_params)

    async def _pin(self, request: Request, route: routed.Routed | None) -> routed.Pinned:
        if route:
            for tokens in (route.pinned.prompt, *route.sent):
                self.prompts.check_ids(tokens, handoff.FIELD)
            return route.pinned
        prompt = await self.prompts.tokens(request, self.engine.max_model_len)
        return routed.Pinned(
            prompt, self.prompts.seed(request), secrets.token_hex(16), int(time.time())
        )

    async def _prepare(self, path: str, http: web.Request) -> web.Response:
        """Checks a request without running it, and says how much of its prompt is cached."""
        request, route = await self._read(path, http)
        with self.gate.admit(under_way=bool(route and route.sent)):
            pinned = await self._pin(request, route)
            self.prompts.params(request, pinned, self.engine.max_model_len)
        cached = self.engine.cached_tokens(pinned.prompt, request.cache_salt)
        return json_response(routed.Prepared(pinned, cached))

    async def _generate(self, path: str, http: web.Request) -> web.StreamResponse:
        request, route = await self._read(path, http)
        transfer = handoff.parse_handoff(request.kv_transfer_params)
        if isinstance(transfer, handoff.PrefillOrder):
            request = _prompt_only(request)
        with self.gate.admit(under_way=bool(route and route.sent)):
            pinned = await self._pin(request, route)
            prompt_ids = pinned.prompt if request.return_token_ids else None
            name, pieces = request.model or self.served.names[0], self.prompts.tokenizer.token_bytes
            reply = _KINDS[path][1](pinned.id, pinned.created, name, pieces, prompt_ids)
            with self._job(request, pinned) as job:
                for output in job.replay(route.sent if route else []):
                    reply.chunk(output)  # for what it remembers
                self.roles.start(job, transfer, http.get_extra_info("sockname")[0])
                if not request.stream:
                    return json_response(await _whole(job, reply))
                stream = EventStream(http, self.send_timeout)
                return await _stream(job, reply, request.stream_options, stream, bool(route))

    def _job(self, request: Request, pinned: routed.Pinned) -> Job:
        params = self.prompts.params(request, pinned, self.engine.max_model_len)
        log.info("%d prompt tokens", len(pinned.prompt))
        tokenizer = self.prompts.tokenizer
        return Job(self.engine, tokenizer, pinned.prompt, params, request.n, request.cache_salt)

    async def _lend(self, http: web.Request) -> web.StreamResponse:
        """The ticket comes at once. The reply and the lease end together, whichever ends first."""
        order = convert(await read_body(http), routed.LeaseOrder)
        producer = self.roles.need_producer()
        self.prompts.check_ids(order.prompt, "prompt")
        request = CompletionRequest(prompt=order.prompt, max_tokens=1, cache_salt=order.cache_salt)
        stream, host = EventStream(http, self.send_timeout), http.get_extra_info("sockname")[0]
        with (
            self.gate.admit(),
            self._job(request, routed.Pinned(order.prompt, 0, "", 0)) as job,
            producer.promise(job, host) as ended,
        ):
            await stream.send(event(msgspec.to_builtins(job.ticket)))
            await ended.wait()
        return stream.response


def _prompt_only(request: Request) -> Request:
    changes = {"max_completion_tokens": 1, "min_tokens": 0, "n": 1, "stream": False}
    return msgspec.structs.replace(request, **changes)


def _usage(job: Job) -> Json:
    return {"usage": usage(len(job.prompt), job.generated, job.cached_tokens)}


async def _whole(job: Job, reply: Reply) -> Json:
    samples: list[list[Output]] = [[] for _ in range(job.samples)]
    async for output in job:
        samples[output.index].append(output)
    return reply.whole(samples) | _usage(job) | ({handoff.FIELD: job.ticket} if job.ticket else {})


async def _stream(
    job: Job, reply: Reply, options: StreamOptions, stream: EventStream, marked: bool
) -> web.StreamResponse:
    """The headers wait for the first token, so an earlier failure still gets its own status."""
    try:
        async for output in job:
            running_usage = _usage(job) if options.continuous_usage_stats else {}
            mark = routed.token_mark(output.index, output.sampled.token) if marked else b""
            await stream.send(mark + event(reply.chunk(output) | running_usage))
        ending = event(reply.chunk() | _usage(job)) if options.include_usage else b""
    except ApiError as error:
        if not stream.response.prepared:
            raise
        if marked and error.status == 503:
            stream.abort()  # The router takes the request elsewhere.
        ending = event(error.body())
    await stream.send((routed.END_MARK if marked else b"") + ending + DONE)
    return stream.response
