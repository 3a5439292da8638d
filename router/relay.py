"""A request's path through the fleet: prefill, then decode, whose reply goes to the client."""

import asyncio
import contextlib
import io
import json
import logging
import secrets

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import Counter

from baton.router.fleet import PROBE_TIMEOUT, Fleet, Worker, WorkerDownError
from baton.shared.protocol.body import Body
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, PrefillOrder
from baton.shared.protocol.replies import DONE, event
from baton.shared.server.http import EventStream, request_id_header

log = logging.getLogger(__name__)


class Relay:
    def __init__(self, fleet: Fleet, failovers: Counter, send_timeout: float) -> None:
        self._fleet = fleet
        self._failovers = failovers
        self._send_timeout = send_timeout
        self._errands: set[asyncio.Task[None]] = set()

    async def generate(self, request: web.Request, body: Body) -> web.StreamResponse:
        body.pop(FIELD, None)  # It would let a client make a worker connect anywhere.
        context = self._decoder().max_model_len
        prefiller = self._fleet.pick("prefill")
        if prefiller is None:
            return await self.forward(request, body)
        order = PrefillOrder(lease=secrets.token_hex(16), decoder_max_model_len=context)
        collected = False
        try:
            ticket = await self._prefill(prefiller, request, body, order)
            response = await self.forward(request, body | ticket)
            collected = bool(ticket) and response.status == 200
            return response
        finally:
            if not collected:  # In a task of its own, because this one may have been cancelled.
                errand = asyncio.create_task(self._end_lease(prefiller, order))
                self._errands.add(errand)
                errand.add_done_callback(self._errands.discard)

    async def forward(self, request: web.Request, body: Body | None) -> web.StreamResponse:
        """To a decode worker, or to another if that one fails before the client has had a byte."""
        failed: list[Worker] = []
        stream = EventStream(request, self._send_timeout)
        while True:
            decoder = self._decoder(failed)
            if failed:
                self._failovers.inc()
            try:
                async with decoder.call(), self._send(decoder, request, body) as reply:
                    if reply.content_type == "text/event-stream":
                        return await _relay_events(reply, stream)
                    if reply.status == 503:  # It has lost a rank.
                        reply.raise_for_status()
                    content, kind = await reply.read(), reply.content_type
                    return web.Response(body=content, status=reply.status, content_type=kind)
            except WorkerDownError as error:
                log.warning("%s", error)
                if stream.response.prepared:
                    await stream.send(event(ApiError(str(error), status=502).body()) + DONE)
                    return stream.response
                failed.append(decoder)

    def _decoder(self, failed: list[Worker] | None = None) -> Worker:
        if decoder := self._fleet.pick("decode", failed or ()):
            return decoder
        reasons = "; ".join(
            f"{worker.url}: {'it failed' if worker.healthy else worker.problem}"
            for worker in self._fleet.workers
            if worker.role == "decode"
        )
        raise ApiError(f"No decode worker can serve. {reasons}", status=503)

    async def _prefill(
        self, prefiller: Worker, request: web.Request, body: Body, order: PrefillOrder
    ) -> Body:
        """What to add to decode's request. If that is nothing, decode computes the prompt, and it
        is also the one to refuse a bad request."""
        body = body | {FIELD: msgspec.to_builtins(order)}
        try:
            async with prefiller.call(), self._send(prefiller, request, body) as reply:
                answer = await reply.json()
        except WorkerDownError as error:
            log.warning("%s Decode computes the prompt.", error)
            self._failovers.inc()
            return {}
        if reply.status == 400 and answer["error"]["param"] == FIELD:
            raise ApiError(
                f"{prefiller.url} cannot prefill: {answer['error']['message']}", status=502
            )
        return {FIELD: answer[FIELD]} if FIELD in answer else {}

    def _send(
        self, worker: Worker, request: web.Request, body: Body | None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
        data = None if body is None else io.BytesIO(compact.encode(body).encode())
        headers = {"Content-Type": "application/json"} | request_id_header(request)
        url = worker.url + request.path
        return self._fleet.session.request(request.method, url, data=data, headers=headers)

    async def _end_lease(self, prefiller: Worker, order: PrefillOrder) -> None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # Then it expires.
            url = f"{prefiller.url}/leases/{order.lease}"
            (await self._fleet.session.delete(url, timeout=PROBE_TIMEOUT)).release()


async def _relay_events(reply: aiohttp.ClientResponse, stream: EventStream) -> web.StreamResponse:
    """Whole events only, so that an error can follow whatever has been sent."""
    partial = b""
    async for data in reply.content.iter_any():
        events, boundary, partial = (partial + data).rpartition(b"\n\n")
        if boundary:
            await stream.send(events + boundary)
    return stream.response
