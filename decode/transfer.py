"""Decode's side of one hand-off: a prefill worker as a `KVSource`."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

import msgspec
import zmq

from baton.shared.engine.engine import Engine
from baton.shared.engine.kv_source import KVUnavailableError, Loaded
from baton.shared.kv import transport, wire
from baton.shared.kv.pool import BlockTable
from baton.shared.options import TransferOptions
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import TokenLogprobs

RELEASE_LINGER_MS = 1000

M = TypeVar("M", bound=wire.Message)


@contextlib.contextmanager
def _failures_as_unavailable() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise KVUnavailableError("the prefill worker does not answer") from None
    except (wire.WireError, zmq.ZMQError, msgspec.DecodeError) as error:
        raise KVUnavailableError(str(error)) from None


class Transfer:
    """A context manager: any exit ends the lease. Each transfer has its own socket, so a late
    reply can reach no other request."""

    def __init__(
        self, ticket: Ticket, hello: wire.Hello, engine: Engine, options: TransferOptions
    ) -> None:
        self._hello = hello
        self._store = store = engine.kv
        self._metrics = engine.metrics
        self._lease_seconds = 0.0
        self._timeout = options.timeout_seconds
        with _failures_as_unavailable():
            host, port = ticket.remote_host, ticket.remote_port
            self._socket = transport.connect(host, port, store.largest_row, options.curve_key)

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
        welcome, _ = await self._receive(wire.Welcome)
        self._lease_seconds = welcome.lease_seconds
        return welcome

    async def keep_until(self, admitted: asyncio.Event) -> None:
        while not admitted.is_set():
            try:
                async with asyncio.timeout(self._lease_seconds / 3):
                    await admitted.wait()
            except TimeoutError:
                await self.greet()

    async def load(
        self, table: BlockTable, start: int, end: int, prompt_logprobs: int | None
    ) -> AsyncIterator[Loaded]:
        """Pulls each chunk of the prompt while prefill computes the next, and then any state. A
        stretch counts as loaded only if the sequence could go on from its end."""
        total, pulled, seconds = 0.0, start, 0.0
        logprobs: list[TokenLogprobs] = []
        while pulled < end:
            progress = await self._progress(pulled)
            reached, began = min(progress.ready, end), time.monotonic()
            # A compressed key is written with its group's last token, so part of one comes again.
            await self._pull(table, range(pulled - pulled % self._store.rate, reached))
            if prompt_logprobs is not None:
                logprobs += await self._scores(pulled, reached, prompt_logprobs)
            if reached == end and (state := table.expect_state(start, end)):
                await self._pull(table, state, of_state=True)
            pulled, seconds = reached, seconds + time.monotonic() - began
            if table.resume_point(reached) == reached:
                self._metrics.kv_received_tokens.inc(reached - start)
                yield Loaded(reached, logprobs, progress.cached_tokens, seconds)
                start, total, seconds, logprobs = reached, total + seconds, 0.0, []
        self._metrics.kv_transfer.observe(total)

    async def _progress(self, beyond: int) -> wire.Progress:
        """Waits until prefill has more than `beyond` tokens. The first call starts its work."""
        while True:
            await self._send(wire.Await(self._hello.lease, beyond, self._timeout / 2))
            if (progress := (await self._receive(wire.Progress))[0]).ready > beyond:
                return progress

    async def _pull(self, table: BlockTable, rows: range, of_state: bool = False) -> None:
        if not (row_bytes := self._store.row_bytes(of_state)):  # All layers are windowed.
            return
        size = wire.chunk_tokens(row_bytes)
        pull = wire.PullState if of_state else wire.Pull
        asked: deque[wire.Chunk] = deque()
        for first in rows[::size]:
            asked.append(wire.Chunk(first, min(first + size, rows.stop)))
            await self._send(pull(self._hello.lease, first, asked[-1].end))
            if len(asked) == transport.CHUNKS_IN_FLIGHT:
                await self._store_chunk(table, asked.popleft(), of_state)
        while asked:
            await self._store_chunk(table, asked.popleft(), of_state)

    async def _scores(self, start: int, end: int, alternatives: int) -> list[TokenLogprobs]:
        scores: list[TokenLogprobs] = []
        for first in range(start, end, wire.MAX_SCORES):
            last = min(first + wire.MAX_SCORES, end)
            await self._send(wire.PullScores(self._hello.lease, first, last, alternatives))
            payload = (await self._receive(wire.Scores))[1]
            with _failures_as_unavailable():
                scores += msgspec.msgpack.decode(payload, type=list[TokenLogprobs])
        if len(scores) != end - start:
            raise KVUnavailableError("the prompt logprobs are not those that were asked for")
        return scores

    async def _store_chunk(self, table: BlockTable, expected: wire.Chunk, of_state: bool) -> None:
        chunk, payload = await self._receive(wire.Chunk)
        size = (expected.end - expected.start) * self._store.row_bytes(of_state)
        if chunk != expected or len(payload) != size:
            raise KVUnavailableError("a chunk is not the one that was asked for")
        await self._store.write(table, chunk.start, chunk.end, payload, of_state)

    async def _send(self, message: wire.Message) -> None:
        with _failures_as_unavailable():
            async with asyncio.timeout(self._timeout):
                await self._socket.send_multipart(wire.encode(message))

    async def _receive(self, kind: type[M]) -> tuple[M, memoryview]:
        await asyncio.sleep(0)  # Otherwise messages that are already here would never yield.
        with _failures_as_unavailable():
            async with asyncio.timeout(self._timeout):
                frames = await self._socket.recv_multipart(copy=False)
            message, payload = wire.decode([frame.buffer for frame in frames])
        if isinstance(message, wire.Refusal):
            raise KVUnavailableError(message.reason)
        if not isinstance(message, kind):
            raise KVUnavailableError(
                f"a {type(message).__name__} came in place of a {kind.__name__}"
            )
        return message, payload
