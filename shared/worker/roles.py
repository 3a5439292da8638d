"""Decides where a prompt's KV cache comes from, and whether it goes to another worker.

A worker can always compute a prompt and answer it alone. Its `kv_role` may add two roles. As a
producer (prefill), it computes a prompt and keeps the KV cache under a lease, for another worker to
fetch. As a consumer (decode), it fetches a KV cache instead of computing it. The `prefill` and
`decode` packages implement the two, and this module has the interfaces that the routes use.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from baton.shared.engine.kv_source import KVSource, KVUnavailableError
from baton.shared.engine.sequence_group import SequenceGroup, Source
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, RemoteDecode, Ticket

# What a request asks for a prompt: to keep its KV cache for another worker (`RemoteDecode`), to
# fetch the cache from another worker (`Ticket`), or neither.
Handoff = RemoteDecode | Ticket | None


class Producer(Protocol):
    """The prefill role. `prefill` and `promise` both set `group.ticket`, which tells a decode
    worker to fetch the KV cache from `host`."""

    def prefill(self, group: SequenceGroup, host: str) -> None:
        """Computes the prompt at once, and then keeps its KV cache under a lease. This is what an
        outside proxy asks for."""

    def promise(self, group: SequenceGroup, host: str) -> AbstractContextManager[asyncio.Event]:
        """Opens a lease at once, but computes the prompt only when decode asks for it. This is what
        Baton's router asks for. The event is set when the lease ends, and leaving the block ends
        the lease."""

    def end_lease(self, lease: str) -> None:
        """Frees the KV cache of the lease with that name, if it is still open."""

    def has_leases(self) -> bool:
        """Returns whether any lease is open. A worker that drains waits until none is."""


class Consumer(Protocol):
    """The decode role."""

    def source(self, ticket: Ticket, prompt_hash: bytes) -> Source:
        """Returns a context manager that connects to the prefill worker that `ticket` names. That
        worker refuses unless its prompt has the same `prompt_hash`."""


@dataclass(frozen=True)
class Roles:
    """The roles that a worker has: both, one or neither."""

    producer: Producer | None = None
    consumer: Consumer | None = None

    def start(
        self, group: SequenceGroup, handoff: Handoff, host: str, on_failure: Callable[[str], None]
    ) -> None:
        """Submits a prompt's samples to the engine in the way that `handoff` asks for. `host` is
        the address at which the caller has reached this worker. If fetching the KV cache fails,
        `on_failure` gets the cause, and the prompt is computed here."""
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
        """Returns the prefill role, or raises a 400 if the worker lacks it."""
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
