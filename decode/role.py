"""The decode role."""

import asyncio
import functools
import logging
import time

from baton.decode.transfer import IncompatibleError, Transfer, TransferError
from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.engine.sequence import Sequence
from baton.shared.kv import wire
from baton.shared.kv.pool import BlockTable
from baton.shared.options import TransferOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import Ticket

log = logging.getLogger(__name__)


class DecodeRole:
    def __init__(self, engine: Engine, options: TransferOptions) -> None:
        self._engine = engine
        self._timeout = options.timeout_seconds

    async def decode(self, job: Job, ticket: Ticket) -> None:
        engine = self._engine
        hello = wire.Hello(ticket.lease, engine.fingerprint, job.prompt_hash)
        try:
            with Transfer(ticket, hello, engine.kv, self._timeout) as transfer:
                welcome = await transfer.greet()
                _compare_kernels(welcome.kernels, engine.model.backend.name)
                job.cached_elsewhere = ticket.cached_tokens
                for _ in range(job.samples):  # In turn, so that each finds the first's blocks.
                    await self._import(job.new_sequence(), transfer, welcome.lease_seconds)
        except IncompatibleError as error:
            engine.metrics.kv_transfer_failures.inc()
            log.error("A hand-off was refused: %r", str(error))
            raise ApiError(f"The hand-off was refused: {error}.", status=502) from None
        except TransferError as error:
            engine.metrics.kv_transfer_failures.inc()
            log.warning("A hand-off failed, so the prompt is computed here: %r", str(error))
            await job.compute_here()

    async def _import(self, sequence: Sequence, transfer: Transfer, lease_seconds: float) -> None:
        """Reserves blocks, then fills those that the prefix cache did not. The last position is
        left to this worker, so that every token passes through one commit."""
        engine = self._engine
        reserved: asyncio.Future[BlockTable] = asyncio.get_running_loop().create_future()
        sequence.on_reserved = reserved.set_result
        engine.submit(sequence)
        try:
            while not (await asyncio.wait([reserved], timeout=lease_seconds / 3))[0]:
                await transfer.greet()
            start, end, began = sequence.computed, sequence.prompt_length - 1, time.monotonic()
            await transfer.pull(reserved.result(), start, end)
        except TransferError:
            sequence.on_reserved = None
            if reserved.done():
                engine.resume(sequence, sequence.computed)
            raise
        engine.metrics.kv_received_tokens.inc(end - start)
        engine.metrics.kv_transfer.observe(time.monotonic() - began)
        engine.resume(sequence, end)


@functools.lru_cache(16)  # so that it warns once
def _compare_kernels(theirs: str, ours: str) -> None:
    if theirs != ours:
        log.warning(
            "Prefill runs the %r kernels and decode %r, so answers may differ in their last bits "
            "from a single worker's. Give both the same --kernels.",
            *(theirs, ours),
        )
