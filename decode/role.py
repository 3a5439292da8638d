"""The decode role: it loads a prompt's KV cache from a prefill worker and generates from there."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from baton.decode.transfer import Transfer
from baton.shared.engine.engine import Engine
from baton.shared.engine.kv_source import KVSource, KVUnavailableError
from baton.shared.kv import wire
from baton.shared.options import TransferOptions
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.pacing import pause

log = logging.getLogger(__name__)


class DecodeRole:
    def __init__(self, engine: Engine, options: TransferOptions) -> None:
        self._engine = engine
        self._options = options

    @contextlib.asynccontextmanager
    async def source(self, ticket: Ticket, prompt_hash: bytes) -> AsyncIterator[KVSource]:
        """Connects to the prefill worker. Every failure inside the block is logged and counted."""
        engine = self._engine
        hello = wire.Hello(ticket.lease, engine.fingerprint, prompt_hash)
        try:
            with Transfer(ticket, hello, engine, self._options) as transfer:
                welcome = await transfer.greet()
                if welcome.kernels != engine.kernels:  # Their KV cache has other bits.
                    kernels = f"{welcome.kernels[:200]} against {engine.kernels}"
                    raise KVUnavailableError(f"prefill and decode differ in kernels ({kernels})")
                try:
                    yield transfer
                except asyncio.CancelledError:
                    await pause()  # An abandoned batch has a socket to close for each prompt.
                    raise
        except KVUnavailableError as error:
            engine.metrics.kv_transfer_failures.inc()
            log.warning("A hand-off failed, so the prompt is computed here: %r", str(error))
            raise
