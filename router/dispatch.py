"""A generation request's path through the fleet.

A decode worker checks it and pins all that is open to chance. Prefill and decode then work at once.
If either fails, it all starts again from the pinned request and the tokens that the client has.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import aiohttp
import msgspec
from aiohttp import web

from baton.router.calls import call
from baton.router.fleet import Fleet
from baton.router.relay import Relay
from baton.router.retries import Retries
from baton.router.worker import Worker, WorkerBusyError
from baton.shared.http.request_log import log
from baton.shared.protocol import routed
from baton.shared.protocol.body import Body
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, Ticket


class Dispatch:
    def __init__(self, fleet: Fleet, retries: Retries, relay: Relay, path: str, body: Body) -> None:
        self._session = fleet.session
        self._threshold = fleet.options.split_threshold
        self._retries = retries
        self._relay = relay
        self._path = path
        # A client's own would let it make a worker connect anywhere.
        self._body = {name: value for name, value in body.items() if name != FIELD}
        self._pinned: routed.Pinned | None = None

    async def run(self) -> web.StreamResponse:
        try:
            response = await self._retries.run(self._attempt)
        except ApiError as error:
            if not self._relay.begun:
                raise
            return await self._relay.finish(error)
        return await self._relay.finish() if self._relay.begun else response

    async def _attempt(self, decoder: Worker) -> web.StreamResponse:
        if self._relay.begun and self._pinned is None:
            raise ApiError(
                "The worker failed. Only a Baton worker's stream can be resumed.", status=502
            )
        had = self._relay.tokens
        try:
            orders = await self._prepare(decoder)
            prefiller = self._retries.prefiller() if any(orders) else None
            log.info(
                "Decode at %s, prefill %s",
                decoder.url,
                f"at {prefiller.url}" if prefiller else "too",
            )
            async with (
                self._leases(prefiller, orders) as tickets,
                call(self._session, decoder, self._path, self._request(tickets)) as reply,
            ):
                await _raise_refusal(reply)
                return await self._relay.forward(reply)
        finally:
            if self._relay.tokens > had:
                self._retries.note_progress(decoder)

    def _request(self, tickets: list[Ticket | None]) -> Body:
        if self._pinned is None:
            return self._body
        route = routed.Routed(self._pinned, tickets, self._relay.sent)
        return self._body | {FIELD: {routed.KEY: route}}

    async def _prepare(self, decoder: Worker) -> list[routed.LeaseOrder | None]:
        """An order for each prompt that is worth a hand-off. A plain OpenAI server works alone."""
        if not decoder.status.instance:
            return []
        path = routed.PREPARE + self._path
        async with call(self._session, decoder, path, self._request([])) as reply:
            await _raise_refusal(reply)
            prepared = msgspec.json.decode(await reply.read(), type=routed.Prepared)
        self._pinned, salt = prepared.pinned, self._body.get("cache_salt", "")
        return [
            routed.LeaseOrder(prompt, salt, prepared.prompt_logprobs)
            if uncached >= self._threshold
            else None
            for prompt, uncached in zip(self._pinned.prompts, prepared.uncached_tokens, strict=True)
        ]

    @contextlib.asynccontextmanager
    async def _leases(
        self, prefiller: Worker | None, orders: Sequence[routed.LeaseOrder | None]
    ) -> AsyncIterator[list[Ticket | None]]:
        """Yields the tickets. If prefill fails before decode has collected, so does the block."""
        if prefiller is None:
            yield []
            return
        tickets = [asyncio.Future[Ticket]() if order else None for order in orders]
        try:
            async with asyncio.TaskGroup() as group:
                holdings = [
                    group.create_task(self._hold(prefiller, order, ticket))
                    for order, ticket in zip(orders, tickets, strict=True)
                    if order and ticket
                ]
                for holding in holdings:
                    prefiller.claim_for(holding)
                yield [await asyncio.shield(ticket) if ticket else None for ticket in tickets]
                for holding in holdings:
                    holding.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _hold(
        self, prefiller: Worker, order: routed.LeaseOrder, ticket: "asyncio.Future[Ticket]"
    ) -> None:
        """The lease lasts as long as this call."""
        async with call(self._session, prefiller, routed.LEASES, order) as reply:
            try:
                await _raise_refusal(reply)
            except ApiError as error:
                if error.param == FIELD:
                    raise ApiError(f"{prefiller.url} cannot prefill: {error}", status=502) from None
                raise WorkerBusyError(prefiller, "has too small a pool") from None
            line = await reply.content.readline()
            ticket.set_result(msgspec.json.decode(line.removeprefix(b"data: "), type=Ticket))
            await reply.read()


class _Error(msgspec.Struct):
    message: str
    param: str | None = None


async def _raise_refusal(reply: aiohttp.ClientResponse) -> None:
    if reply.status == 200:
        return
    try:
        error = msgspec.json.decode(await reply.read(), type=dict[str, _Error])["error"]
    except (msgspec.DecodeError, KeyError):
        raise ApiError(f"A worker answered with status {reply.status}.", status=502) from None
    raise ApiError(error.message, error.param, reply.status)
