"""A worker's routes that run the engine. protocol/routed.py describes those for the router."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
from aiohttp import web

from baton.shared.dialects.dialect import Dialect
from baton.shared.dialects.registry import DIALECTS
from baton.shared.generation.core import Core
from baton.shared.http import request_log
from baton.shared.http.admission import Admission
from baton.shared.http.server import EventStream, own_address, read_body, read_bytes
from baton.shared.protocol import routed
from baton.shared.protocol.handoff import RemoteDecode, Ticket, parse_handoff
from baton.shared.protocol.request import GenerationRequest
from baton.shared.protocol.task import Task
from baton.shared.worker.responder import Responder
from baton.shared.worker.roles import Handoff, Roles

_LINES = "application/jsonl"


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
        body = await read_body(http)
        request, handoff = dialect.parse(body), parse_handoff(body)
        if isinstance(handoff, RemoteDecode):
            request = _first_token_only(request)
        with self.admission.admit():
            task = await self.core.planner.plan(request)
            handoffs: Sequence[Handoff] = [handoff] * len(task.prompts)
            if isinstance(handoff, Ticket):
                handoffs = handoff.for_each_prompt()
            return await self.responder.respond(http, dialect, task, handoffs)

    async def _prepare(self, dialect: Dialect, http: web.Request) -> web.Response:
        """Plans a client's request for the router. Its `kv_transfer_params` are ignored, or else
        any client could make a worker connect to an address of its choice."""
        request = dialect.parse(await read_body(http))
        with self.admission.admit():
            task = await self.core.planner.plan(request)
        return _msgpack_response(routed.Prepared(task, self.core.generator.uncached_tokens(task)))

    async def _look_up(self, http: web.Request) -> web.Response:
        task = routed.decode(await read_bytes(http, routed.MAX_CALL_BYTES), Task)
        self.core.generator.check(task)
        return _msgpack_response(self.core.generator.uncached_tokens(task))

    async def _generate(self, dialect: Dialect, http: web.Request) -> web.StreamResponse:
        asked = routed.decode(await read_bytes(http, routed.MAX_CALL_BYTES), routed.Assignment)
        handoffs = asked.tickets or [None] * len(asked.task.prompts)
        with self.admission.admit(under_way=bool(asked.sent)):
            return await self.responder.respond(http, dialect, asked.task, handoffs, asked.sent)

    async def _lend(self, http: web.Request) -> web.StreamResponse:
        """Sends a ticket at once, and keeps the reply open. When either the reply or the lease
        ends, so does the other."""
        task = routed.decode(await read_bytes(http, routed.MAX_CALL_BYTES), Task)
        producer, stream = self.roles.need_producer(), EventStream(http, self.send_timeout, _LINES)
        with (
            self.admission.admit(),
            self.core.generator.prompt_only(task) as group,
            producer.promise(group, own_address(http)) as ended,
        ):
            request_log.log.info("%d prompt tokens", len(group.prompt))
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


def _msgpack_response(payload: object) -> web.Response:
    return web.Response(body=msgspec.msgpack.encode(payload), content_type=routed.MSGPACK)
