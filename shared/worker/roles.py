"""A role is a policy for getting a prompt into the engine. A worker may have both, or neither."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from baton.shared.engine.kv_source import KVSource, KVUnavailableError
from baton.shared.engine.sequence_group import SequenceGroup, Source
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, RemoteDecode, Ticket

Handoff = RemoteDecode | Ticket | None


class Producer(Protocol):
    """The prefill role. Both ways of lending a prompt set `group.ticket`, which names `host`: the
    address at which the caller has reached this worker."""

    def prefill(self, group: SequenceGroup, host: str) -> None:
        """Computes the prompt now, and then holds it under a lease."""

    def promise(self, group: SequenceGroup, host: str) -> AbstractContextManager[asyncio.Event]:
        """Opens a lease now, and computes when decode asks. The event marks the lease's end."""

    def end_lease(self, lease: str) -> None: ...

    def has_leases(self) -> bool: ...


class Consumer(Protocol):
    """The decode role."""

    def source(self, ticket: Ticket, prompt_hash: bytes) -> Source:
        """The prefill worker that `ticket` names, as a source of the prompt's KV cache."""


@dataclass(frozen=True)
class Roles:
    producer: Producer | None = None
    consumer: Consumer | None = None

    def start(
        self, group: SequenceGroup, handoff: Handoff, host: str, on_failure: Callable[[str], None]
    ) -> None:
        """`on_failure` gets the cause if a transfer fails. The prompt is then computed here."""
        match handoff:
            case None:
                group.start()
            case RemoteDecode():
                self.need_producer().prefill(group, host)
            case Ticket() if self.consumer:
                source = self.consumer.source(handoff, group.prompt_hash)
                group.start(_reporting(source, on_failure))
            case _:
                raise _lacking("kv_consumer")

    def need_producer(self) -> Producer:
        if self.producer is None:
            raise _lacking("kv_producer")
        return self.producer


@asynccontextmanager
async def _reporting(source: Source, on_failure: Callable[[str], None]) -> AsyncIterator[KVSource]:
    try:
        async with source as opened:
            yield opened
    except KVUnavailableError as error:
        on_failure(str(error))
        raise


def _lacking(role: str) -> ApiError:
    message = (
        f"{FIELD} needs a worker whose --kv-transfer-config has the kv_role {role} or kv_both."
    )
    return ApiError(message, FIELD)
