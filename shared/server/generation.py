"""A worker's routes that run the engine."""

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
from aiohttp import web

from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.engine.timeline import Timeline
from baton.shared.http import request_log
from baton.shared.http.admission import Admission
from baton.shared.http.server import EventStream, json_response, read_body
from baton.shared.protocol import activity, handoff, routed
from baton.shared.protocol.body import convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.replies import event
from baton.shared.protocol.requests import MAX_CHOICES, ChatRequest, CompletionRequest
from baton.shared.server.planning import Planner, Prompt
from baton.shared.server.prompts import Prompts, Request
from baton.shared.server.reply import Reply
from baton.shared.server.roles import Handoff, Roles
from baton.shared.server.served import ServedModel

_KINDS: dict[str, type[Request]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
}


@dataclass(frozen=True)
class Generation:
    engine: Engine
    prompts: Prompts
    planner: Planner
    roles: Roles
    served: ServedModel
    admission: Admission
    send_timeout: float
    # The latest prompts that were to be answered here, each with its request's id.
    recent: deque[tuple[str, Timeline]] = field(default_factory=partial(deque, (), activity.RECENT))

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(path, partial(self._generate, path)) for path in _KINDS),
            *(web.post(routed.PREPARE + path, partial(self._prepare, path)) for path in _KINDS),
            web.post(routed.LEASES, self._lend),
        ]

    async def _read(self, path: str, http: web.Request) -> tuple[Request, routed.Routed | None]:
        request = self.served.parse(await read_body(http), _KINDS[path])
        return request, routed.parse_routed(request.kv_transfer_params)

    async def _plan(
        self, request: Request, route: routed.Routed | None
    ) -> tuple[routed.Pinned, list[Prompt]]:
        context = self.engine.max_model_len
        if route:
            pinned = route.pinned
            if len(pinned.prompts) * request.n > MAX_CHOICES:
                raise ApiError(f"{handoff.FIELD} holds too many prompts.", handoff.FIELD)
            for tokens in (*pinned.prompts, *route.sent):
                self.prompts.check_ids(tokens, handoff.FIELD)
        else:
            prompts, seed = await self.prompts.tokens(request, context), self.planner.seed(request)
            pinned = routed.Pinned(prompts, seed, secrets.token_hex(16), int(time.time()))
        return pinned, await self.planner.plan(request, pinned, context)

    async def _prepare(self, path: str, http: web.Request) -> web.Response:
        """Checks a request without running it, and says how much of it is not cached."""
        request, route = await self._read(path, http)
        with self.admission.admit(under_way=bool(route and route.sent)):
            pinned, _ = await self._plan(request, route)
        scored, cached = request.prompt_alternatives, self.engine.cached_tokens
        uncached = [
            len(tokens) - (cached(tokens, request.cache_salt) if scored is None else 0)
            for tokens in pinned.prompts
        ]
        return json_response(routed.Prepared(pinned, uncached, scored))

    async def _generate(self, path: str, http: web.Request) -> web.StreamResponse:
        request, route = await self._read(path, http)
        transfer = handoff.parse_handoff(request.kv_transfer_params)
        if prompt_only := isinstance(transfer, handoff.PrefillOrder):
            request = _prompt_only(request)
        with self.admission.admit(bool(route and route.sent)), contextlib.ExitStack() as stack:
            pinned, prompts = await self._plan(request, route)
            request_log.log.info("%d prompt tokens", sum(map(len, pinned.prompts)))
            handoffs = _for_each_prompt(transfer, route, len(prompts))
            work = [(each, stack.enter_context(self._job(request, each))) for each in prompts]
            name = request.model or self.served.names[0]
            reply = Reply(request, pinned, name, work, self.prompts.logprobs)
            reply.replay(route.sent if route else [])
            for (_, job), own in zip(work, handoffs, strict=True):
                self.roles.start(job, own, http.get_extra_info("sockname")[0])
                if not prompt_only:
                    self.recent.append((request_log.current(), job.timeline))
            if not request.stream:
                return json_response(await reply.whole())
            await reply.stream(stream := EventStream(http, self.send_timeout), marked=bool(route))
            return stream.response

    def _job(self, request: Request, prompt: Prompt) -> Job:
        tokenizer, salt = self.prompts.tokenizer, request.cache_salt
        return Job(
            self.engine, tokenizer, prompt.tokens, prompt.params, request.n, salt, prompt.guide
        )

    async def _lend(self, http: web.Request) -> web.StreamResponse:
        """The ticket comes at once. The reply and the lease end together, whichever ends first."""
        order = convert(await read_body(http), routed.LeaseOrder)
        producer = self.roles.need_producer()
        self.prompts.check_ids(order.prompt, "prompt")
        request = CompletionRequest(max_tokens=1, **msgspec.structs.asdict(order))
        pinned = routed.Pinned([order.prompt], 0, "", 0)
        (prompt,) = await self.planner.plan(request, pinned, self.engine.max_model_len)
        request_log.log.info("%d prompt tokens", len(order.prompt))
        stream, host = EventStream(http, self.send_timeout), http.get_extra_info("sockname")[0]
        with (
            self.admission.admit(),
            self._job(request, prompt) as job,
            producer.promise(job, host) as ended,
        ):
            await stream.send(event(msgspec.to_builtins(job.ticket)))
            await ended.wait()
        return stream.response


def _prompt_only(request: Request) -> Request:
    changes = {"max_completion_tokens": 1, "min_tokens": 0, "n": 1, "stream": False}
    return msgspec.structs.replace(request, **changes)


def _for_each_prompt(given: Handoff, route: routed.Routed | None, count: int) -> Sequence[Handoff]:
    each: Sequence[Handoff] = [given] * count
    if isinstance(given, handoff.Ticket):
        each = given.for_each_prompt()
    elif route and route.tickets and not given:
        each = route.tickets
    if len(each) != count:
        raise ApiError(f"{handoff.FIELD} is for another number of prompts.", handoff.FIELD)
    return each
