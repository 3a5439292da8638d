"""A worker's routes that run the engine. protocol/routed.py describes those for the router."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from baton.shared.dialects.dialect import Dialect
from baton.shared.dialects.registry import DIALECTS
from baton.shared.generation.checks import check_request, check_total
from baton.shared.generation.core import Core
from baton.shared.http import request_log
from baton.shared.http.admission import ORDINARY, Admission, Hold
from baton.shared.http.bodies import read_body, read_bytes
from baton.shared.http.replies import SMALL_BYTES, EventStream, send_whole
from baton.shared.http.server import own_address
from baton.shared.protocol import routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import RemoteDecode, Ticket, parse_handoff
from baton.shared.protocol.long_calls import decode_in_steps
from baton.shared.protocol.pacing import paced, pause
from baton.shared.protocol.request import GenerationRequest
from baton.shared.protocol.task import Task
from baton.shared.worker.responder import Responder
from baton.shared.worker.roles import Handoff, Roles

_LINES = "application/jsonl"

T = TypeVar("T")


@dataclass(frozen=True)
class GenerationApi:
    core: Core
    roles: Roles
    admission: Admission
    responder: Responder
    send_timeout: float

    def routes(self) -> list[web.RouteDef]:
        routes = [
            web.post(routed.LOOKUP, self._look_up),
            web.post(routed.LEASES, self._lend),
            web.delete("/leases/{lease}", self._end_lease),
        ]
        for route, dialect in DIALECTS.items():
            routes += [
                web.post(route, partial(self._answer, dialect)),
                web.post(routed.PREPARE + route, partial(self._prepare, dialect)),
                web.post(routed.GENERATE + route, partial(self._generate, dialect)),
            ]
        return routes

    async def _answer(self, dialect: Dialect, http: web.Request) -> web.StreamResponse:
        """Serves a client directly, or an outside proxy that arranges hand-offs itself."""
        with self.admission.admit() as hold:
            body = await read_body(http, hold)
            request, handoff = dialect.parse(body), parse_handoff(body)
            if isinstance(handoff, RemoteDecode):
                request = _first_token_only(request)
            async with self.core.control.gate.passage():
                task = await self._plan(request, hold)
                del body, request  # They are larger than the task, and answering may take long.
                handoffs: Sequence[Handoff] = [handoff] * len(task.prompts)
                if isinstance(handoff, Ticket):
                    handoffs = handoff.for_each_prompt()
                return await self.responder.respond(http, hold, dialect, task, handoffs)

    async def _prepare(self, dialect: Dialect, http: web.Request) -> web.StreamResponse:
        """Plans a client's request for the router. Its `kv_transfer_params` are ignored, or else
        any client could make a worker connect to an address of its choice."""
        with self.admission.admit() as hold:
            await self.core.control.gate.opened()
            task = await self._plan(dialect.parse(await read_body(http, hold)), hold)
            self.responder.reserve(dialect, task, hold)  # A refusal then comes before any lease.
            prepared = routed.Prepared(task, await self.core.generator.uncached_tokens(task))
            return await self._send(http, prepared)

    async def _plan(self, request: GenerationRequest, hold: Hold) -> Task:
        check_request(request)
        hold.need(samples=request.sampling.n * len(request.inputs.prompts))
        if request.inputs.truncation:  # All of the text is tokenized, whatever its length.
            hold.need(prompt_tokens=hold.drawn.get("body_bytes", 0) // 2)
        if hold.drawn:
            await pause()
        task = await self.core.planner.plan(request)
        check_total(total := sum(len(each.tokens) for each in task.prompts), request.inputs.field)
        if total > ORDINARY.prompt_tokens:
            await pause()
        return task

    async def _look_up(self, http: web.Request) -> web.StreamResponse:
        task = await _read_call(http, Task)
        self.core.identity.check(task.fingerprint)
        self.core.generator.check(task)
        return await self._send(http, await self.core.generator.uncached_tokens(task))

    async def _send(self, http: web.Request, payload: object) -> web.StreamResponse:
        request_log.record().quiet = True  # The call that follows this one gets the line.
        data = msgspec.msgpack.encode(payload)
        return await send_whole(http, [data], self.send_timeout, content_type=routed.MSGPACK)

    async def _generate(self, dialect: Dialect, http: web.Request) -> web.StreamResponse:
        asked = await _read_call(http, routed.Assignment)
        task, sent = asked.task, asked.sent
        handoffs = asked.tickets or [None] * len(task.prompts)
        with self.admission.admit(under_way=bool(sent)) as hold:
            async with self.core.control.gate.passage(planned=True):
                self.core.identity.check(task.fingerprint)
                return await self.responder.respond(
                    http, hold, dialect, task, handoffs, sent, asked.cached_tokens
                )

    async def _lend(self, http: web.Request) -> web.StreamResponse:
        """Sends a ticket at once, and keeps the reply open. When either the reply or the lease
        ends, so does the other."""
        task = await _read_call(http, Task)
        self.core.identity.check(task.fingerprint)
        if not self.core.control.gate.is_open:
            raise ApiError("The worker is paused or changes its weights.", status=routed.CLOSED)
        producer, stream = self.roles.need_producer(), EventStream(http, self.send_timeout, _LINES)
        with (
            self.admission.admit() as hold,
            self.core.generator.prompt_only(task) as group,
            producer.promise(group, own_address(http)) as ended,
        ):
            hold.need(prompt_tokens=len(group.prompt))
            record = request_log.record()
            record.facts["prompt_tokens"], record.ends_by_closing = len(group.prompt), True
            await stream.send(msgspec.json.encode(group.ticket) + b"\n")
            await ended.wait()
        return stream.response

    async def _end_lease(self, http: web.Request) -> web.Response:
        if self.roles.producer:
            self.roles.producer.end_lease(http.match_info["lease"])
        return web.Response(status=204)


def _first_token_only(request: GenerationRequest) -> GenerationRequest:
    """A proxy sends prefill the client's request, but uses only the ticket in the reply."""
    sampling = msgspec.structs.replace(request.sampling, max_tokens=1, min_tokens=0, n=1)
    return replace(request, sampling=sampling, stream=False)


async def _read_call(http: web.Request, kind: type[T]) -> T:
    """Reads one of the router's calls."""
    data = await read_bytes(http, routed.MAX_CALL_BYTES)
    asked = await paced(decode_in_steps(data, kind))
    if len(data) > SMALL_BYTES:
        await pause()
    return asked
