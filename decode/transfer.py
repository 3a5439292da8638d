"""The collecting side of one hand-off."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

import msgspec
import zmq

from baton.shared.engine.kv_access import KVAccess
from baton.shared.kv import transport, wire
from baton.shared.kv.pool import BlockTable
from baton.shared.options import TransferOptions
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import PromptLogprob

RELEASE_LINGER_MS = 1000

M = TypeVar("M", bound=wire.Message)


class TransferError(Exception):
    """The KV cache cannot be had. The prompt can still be computed here."""


class IncompatibleError(Exception):
    """The other worker runs a different model."""


@contextlib.contextmanager
def _failures_as_transfer_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise TransferError("the prefill worker does not answer") from None
    except (wire.WireError, zmq.ZMQError, msgspec.DecodeError) as error:
        raise TransferError(str(error)) from None


class Transfer:
    """A context manager: any exit ends the lease. Each transfer has its own socket, so a late
    reply can reach no other request."""

    def __init__(
        self, ticket: Ticket, hello: wire.Hello, store: KVAccess, options: TransferOptions
    ) -> None:
        self._hello = hello
        self._store = store
        self._timeout = options.timeout_seconds
        with _failures_as_transfer_errors():
            host, port = ticket.remote_host, ticket.remote_port
            self._socket = transport.connect(host, port, store.token_bytes, options.curve_key)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *exception: object) -> None:
        release = wire.encode(wire.Release(self._hello.lease))
        with contextlib.suppress(zmq.ZMQError):
            zmq.Socket.shadow(self._socket.underlying).send_multipart(release, zmq.DONTWAIT)
        self._socket.close(linger=RELEASE_LINGER_MS)

    async def greet(self) -> wire.Welcome:
        """The handshake. It also renews the lease."""
        await self._send(self._hello)
        return (await self._receive(wire.Welcome))[0]

    async def progress(self, beyond: int) -> wire.Progress:
        """Waits until prefill has more than `beyond` tokens. The first call sets it to work."""
        while True:
            await self._send(wire.Await(self._hello.lease, beyond, self._timeout / 2))
            if (progress := (await self._receive(wire.Progress))[0]).ready > beyond:
                return progress

    async def pull(self, table: BlockTable, start: int, end: int) -> None:
        size = wire.chunk_tokens(self._store.token_bytes)
        asked: deque[wire.Chunk] = deque()
        for first in range(start, end, size):
            asked.append(wire.Chunk(first, min(first + size, end)))
            await self._send(wire.Pull(self._hello.lease, first, asked[-1].end))
            if len(asked) == transport.CHUNKS_IN_FLIGHT:
                await self._store_chunk(table, asked.popleft())
        while asked:
            await self._store_chunk(table, asked.popleft())

    async def scores(self, start: int, end: int, alternatives: int) -> list[PromptLogprob]:
        scores: list[PromptLogprob] = []
        for first in range(start, end, wire.MAX_SCORES):
            last = min(first + wire.MAX_SCORES, end)
            await self._send(wire.PullScores(self._hello.lease, first, last, alternatives))
            payload = (await self._receive(wire.Scores))[1]
            with _failures_as_transfer_errors():
                scores += msgspec.msgpack.decode(payload, type=list[PromptLogprob])
        if len(scores) != end - start:
            raise TransferError("the prompt logprobs are not those that were asked for")
        return scores

    async def _store_chunk(self, table: BlockTable, expected: wire.Chunk) -> None:
        chunk, payload = await self._receive(wire.Chunk)
        size = (expected.end - expected.start) * self._store.token_bytes
        if chunk != expected or len(payload) != size:
            raise TransferError("a chunk is not the one that was asked for")
        await self._store.write(table, chunk.start, chunk.end, payload)

    async def _send(self, message: wire.Message) -> None:
        with _failures_as_transfer_errors():
            async with asyncio.timeout(self._timeout):
                await self._socket.send_multipart(wire.encode(message))

    async def _receive(self, kind: type[M]) -> tuple[M, memoryview]:
        await asyncio.sleep(0)  # A message that is already here would not yield to the streams.
        with _failures_as_transfer_errors():
            async with asyncio.timeout(self._timeout):
                frames = await self._socket.recv_multipart(copy=False)
            message, payload = wire.decode([frame.buffer for frame in frames])
        if isinstance(message, wire.Refusal):
            raise (IncompatibleError if message.incompatible else TransferError)(message.reason)
        if not isinstance(message, kind):
            raise TransferError(f"a {type(message).__name__} came in place of a {kind.__name__}")
        return message, payload
