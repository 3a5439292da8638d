"""The router's side of a lease: it asks prefill for a ticket, and keeps that call open."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import aiohttp
import msgspec

from baton.router.calls import call, raise_refusal
from baton.router.worker import Worker, WorkerBusyError
from baton.shared.protocol import routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, Ticket
from baton.shared.protocol.task import Task


@contextlib.asynccontextmanager
async def hold_leases(
    session: aiohttp.ClientSession, prefiller: Worker, task: Task, wanted: Sequence[bool]
) -> AsyncIterator[list[Ticket | None]]:
    """Yields a ticket for each prompt that is `wanted`. The leases end with the block. If prefill
    fails before decode has collected a prompt, the block is interrupted with that error."""
    tickets = [asyncio.Future[Ticket]() if each else None for each in wanted]
    try:
        async with asyncio.TaskGroup() as group:
            holdings = [
                group.create_task(_hold(session, prefiller, task.for_prefill(number), ticket))
                for number, ticket in enumerate(tickets)
                if ticket
            ]
            for holding in holdings:
                prefiller.claim_for(holding)
            yield [await asyncio.shield(ticket) if ticket else None for ticket in tickets]
            for holding in holdings:
                holding.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _hold(
    session: aiohttp.ClientSession, prefiller: Worker, task: Task, ticket: "asyncio.Future[Ticket]"
) -> None:
    """The lease lasts as long as this call."""
    data = msgspec.msgpack.encode(task)
    async with call(session, prefiller, routed.LEASES, data, routed.MSGPACK) as reply:
        try:
            await raise_refusal(reply)
        except ApiError as error:
            if error.param == FIELD:
                raise ApiError(f"{prefiller.url} cannot prefill: {error}", status=502) from None
            raise WorkerBusyError(prefiller, "has too small a pool") from None
        ticket.set_result(msgspec.json.decode(await reply.content.readline(), type=Ticket))
        await reply.read()
