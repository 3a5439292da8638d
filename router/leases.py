"""The router's side of a lease: it asks prefill for a ticket, and keeps that call open."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from baton.router.calls import call, describe_error, error_in
from baton.router.fleet import Fleet
from baton.router.worker import HandoffError, PromptDeclinedError, Worker
from baton.shared.protocol import routed
from baton.shared.protocol.handoff import FIELD, Ticket
from baton.shared.protocol.task import Task

_CALLS_AT_ONCE = 32  # Beginning or ending more in one turn would hold up both event loops.


@contextlib.asynccontextmanager
async def hold_leases(
    fleet: Fleet, prefiller: Worker, task: Task, wanted: Sequence[bool]
) -> AsyncIterator[list[Ticket | None]]:
    """Yields a ticket for each prompt that is `wanted`. The leases end with the block. If prefill
    fails before decode has collected a prompt, the block is interrupted with that error."""
    tickets = [asyncio.Future[Ticket]() if each else None for each in wanted]
    try:
        async with asyncio.TaskGroup() as group:
            holdings: list[asyncio.Task[None]] = []
            try:
                for number, ticket in enumerate(tickets):
                    if ticket:
                        work = _hold(fleet, prefiller, _share_of(task, number), ticket)
                        holdings.append(group.create_task(work))
                        prefiller.claim_for(holdings[-1])
                        if len(holdings) % _CALLS_AT_ONCE == 0:
                            await asyncio.shield(ticket)
                yield [await asyncio.shield(ticket) if ticket else None for ticket in tickets]
            finally:
                await _end(holdings)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _end(holdings: "list[asyncio.Task[None]]") -> None:
    """Cancels the calls a few at a time. A cancelled task and its error refer to each other until
    the error is fetched, which would leave all of them to one long garbage collection."""
    for start in range(0, len(holdings), _CALLS_AT_ONCE):
        some = holdings[start : start + _CALLS_AT_ONCE]
        for holding in some:
            holding.cancel()
        await asyncio.wait(some)
        for holding in some:
            with contextlib.suppress(asyncio.CancelledError):
                holding.exception()


def _share_of(task: Task, number: int) -> Task:
    """Returns prefill's task for one prompt, with the half of the fingerprint that it must have."""
    fingerprint = routed.kv_half(task.fingerprint)
    return msgspec.structs.replace(task.for_prefill(number), fingerprint=fingerprint)


async def _hold(
    fleet: Fleet, prefiller: Worker, task: Task, ticket: "asyncio.Future[Ticket]"
) -> None:
    """The lease lasts as long as this call. A sound worker sends its ticket at once."""
    data, seconds = msgspec.msgpack.encode(task), fleet.options.health_timeout
    try:
        async with (
            asyncio.timeout(seconds) as patience,
            call(fleet.session, prefiller, routed.LEASES, data, routed.MSGPACK) as reply,
        ):
            ticket.set_result(await _read_ticket(prefiller, reply))
            patience.reschedule(None)
            await reply.read()
    except TimeoutError:
        raise HandoffError(prefiller, f"sent no ticket within {seconds:g} s") from None
    finally:
        del patience  # It refers to this task, whose error refers to this frame.


async def _read_ticket(prefiller: Worker, reply: aiohttp.ClientResponse) -> Ticket:
    if reply.status != 200:
        error = await error_in(reply)
        declined = error and error.status in (400, 413, routed.CLOSED) and error.param != FIELD
        kind = PromptDeclinedError if declined else HandoffError
        raise kind(prefiller, await describe_error(reply))
    try:
        return msgspec.json.decode(await reply.content.readline(), type=Ticket)
    except (msgspec.DecodeError, ValueError, HttpProcessingError):
        raise HandoffError(prefiller, "sent something else in place of a ticket") from None
