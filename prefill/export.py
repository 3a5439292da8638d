"""Serves leased KV caches over ZeroMQ."""

import asyncio
import contextlib

import msgspec
import zmq

from baton.prefill.leases import Lease, Leases
from baton.shared.engine.engine import Engine
from baton.shared.kv import transport, wire
from baton.shared.options import TransferOptions
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.protocol import routed

_NO_LEASE = wire.Refusal(routed.NO_LEASE)


class Exporter:
    """Answers the messages of kv/wire.py. The blocks of a chunk are held until they have been
    copied out, even if the lease ends meanwhile."""

    def __init__(self, engine: Engine, leases: Leases, host: str, options: TransferOptions) -> None:
        self._engine = engine
        self._leases = leases
        self._socket, self.port = transport.listen(host, options.port, options.curve_key)
        self._waits: dict[Lease, asyncio.Task[None]] = {}

    async def run(self) -> None:
        with self._socket:
            while True:
                peer, *frames = await self._socket.recv_multipart()
                try:
                    await self._answer(peer, wire.decode(frames)[0])
                except wire.WireError as error:
                    await self._send(peer, wire.Refusal(str(error)[:200]))
                except RankLostError:  # The engine reports it, and ends the worker.
                    await self._send(peer, wire.Refusal("the prefill worker has lost a rank"))
                await asyncio.sleep(0)  # Without this, a busy socket would never yield.

    async def _send(self, peer: bytes, message: wire.Message, payload: wire.Bytes = b"") -> None:
        """Never waits, so that a peer that has left or reads nothing cannot hold up the others."""
        with contextlib.suppress(zmq.ZMQError):
            frames = [peer, *wire.encode(message, payload)]
            await self._socket.send_multipart(frames, zmq.DONTWAIT, copy=False)

    async def _answer(self, peer: bytes, message: wire.Message) -> None:
        match message:
            case wire.Hello() if lease := self._leases.renew(message.lease):
                await self._send(peer, self._greet(lease, message))
            case wire.Await() if lease := self._leases.renew(message.lease):
                if lease in self._waits:
                    raise wire.WireError("somebody is waiting for this lease already")
                lease.claim()
                self._waits[lease] = asyncio.create_task(self._report(peer, lease, message))
            case wire.Pull() | wire.PullState() if lease := self._leases.renew(message.lease):
                of_state = isinstance(message, wire.PullState)
                payload = await self._read(lease, message.start, message.end, of_state)
                await self._send(peer, wire.Chunk(message.start, message.end), payload)
            case wire.PullScores() if lease := self._leases.renew(message.lease):
                await self._send(peer, wire.Scores(), _scores(lease, message))
            case wire.Release():
                self._leases.end(message.lease)
            case _:
                await self._send(peer, _NO_LEASE)

    def _greet(self, lease: Lease, hello: wire.Hello) -> wire.Message:
        if differences := self._engine.fingerprint.differences(hello.fingerprint):
            reason = f"prefill and decode differ in {' and '.join(differences)}"
            return wire.Refusal(reason[:1000], incompatible=True)
        if hello.prompt_hash != lease.prompt_hash:
            return wire.Refusal("the lease is for another prompt")
        return wire.Welcome(self._leases.seconds, self._engine.kernels)

    async def _report(self, peer: bytes, lease: Lease, asked: wire.Await) -> None:
        await lease.wait_beyond(asked.beyond, min(asked.seconds, self._leases.seconds / 3))
        del self._waits[lease]
        progress = wire.Progress(lease.ready, lease.cached_tokens)
        await self._send(peer, _NO_LEASE if lease.ended.is_set() else progress)

    async def _read(self, lease: Lease, start: int, end: int, of_state: bool) -> memoryview:
        kv, table = self._engine.kv, lease.table
        rows = table.held_state(lease.ready) if table and of_state else range(lease.ready)
        row_bytes = kv.row_bytes(of_state) if rows.start <= start < end <= rows.stop else 0
        if not (table and row_bytes and end - start <= wire.chunk_tokens(row_bytes)):
            kind = "the state's rows" if of_state else "tokens"
            raise wire.WireError(f"{kind} {start} to {end} are not a chunk of the lease")
        payload = await kv.read(table, start, end, of_state)
        self._engine.metrics.kv_sent_bytes.inc(len(payload))
        return payload


def _scores(lease: Lease, asked: wire.PullScores) -> bytes:
    scores = lease.scores(asked.start, asked.end, asked.alternatives)
    if scores is None or len(scores) > wire.MAX_SCORES:
        raise wire.WireError("the lease does not have those prompt logprobs")
    return msgspec.msgpack.encode(scores)
