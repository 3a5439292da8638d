"""Serves leased KV caches over ZeroMQ."""

import asyncio
import contextlib

import zmq

from baton.prefill.leases import Lease, Leases
from baton.shared.engine.engine import Engine
from baton.shared.kv import transport, wire

_NO_LEASE = "the lease has ended or never existed"


class Exporter:
    """A chunk's blocks are held until they are copied out, even if the lease ends meanwhile."""

    def __init__(self, engine: Engine, leases: Leases, host: str, port: int) -> None:
        self._engine = engine
        self._leases = leases
        self._socket, self.port = transport.listen(host, port)

    async def run(self) -> None:
        with self._socket:
            while True:
                peer, *frames = await self._socket.recv_multipart()
                if reply := await self._answer(frames):
                    # A peer that has left, or that reads nothing, must not hold up the others.
                    with contextlib.suppress(zmq.ZMQError):
                        await self._socket.send_multipart([peer, *reply], zmq.DONTWAIT, copy=False)
                await asyncio.sleep(0)  # Neither call above yields if it can finish at once.

    async def _answer(self, frames: list[bytes]) -> list[wire.Bytes] | None:
        try:
            message, _ = wire.decode(frames)
        except wire.WireError as error:
            return wire.encode(wire.Refusal(str(error)[:200]))
        match message:
            case wire.Hello():
                return wire.encode(self._greet(message))
            case wire.Pull() if lease := self._leases.renew(message.lease):
                return await self._chunk(lease, message.start, message.end)
            case wire.Release():
                self._leases.end(message.lease)
                return None
        return wire.encode(wire.Refusal(_NO_LEASE))

    def _greet(self, hello: wire.Hello) -> wire.Message:
        lease = self._leases.renew(hello.lease)
        if lease is None:
            return wire.Refusal(_NO_LEASE)
        if differences := self._engine.fingerprint.differences(hello.fingerprint):
            reason = f"prefill and decode differ in {' and '.join(differences)}"
            return wire.Refusal(reason[:1000], incompatible=True)
        if hello.prompt_hash != lease.prompt_hash:
            return wire.Refusal("the lease is for another prompt")
        return wire.Welcome(self._leases.seconds, self._engine.model.backend.name)

    async def _chunk(self, lease: Lease, start: int, end: int) -> list[wire.Bytes]:
        store = self._engine.kv
        if not start < end <= min(lease.tokens, start + wire.chunk_tokens(store.token_bytes)):
            return wire.encode(wire.Refusal(f"tokens {start} to {end} are no chunk of the lease"))
        payload = await store.read(lease.table, start, end)
        self._engine.metrics.kv_sent_bytes.inc(len(payload))
        return wire.encode(wire.Chunk(start, end), payload)
