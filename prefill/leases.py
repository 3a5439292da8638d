"""Prompts whose KV cache is held for a decode worker."""

import asyncio
import logging
from dataclasses import dataclass

from baton.shared.engine.engine import Engine
from baton.shared.kv.pool import BlockTable

log = logging.getLogger(__name__)


@dataclass
class Lease:
    table: BlockTable
    tokens: int
    prompt_hash: bytes
    expiry: asyncio.TimerHandle


class Leases:
    """A lease ends when its collector says so, or when nobody has asked for it in `seconds`."""

    def __init__(self, engine: Engine, seconds: float) -> None:
        self.seconds = seconds
        self._engine = engine
        self._leases: dict[str, Lease] = {}
        engine.metrics.kv_leases.set_function(lambda: len(self._leases))

    def open(self, name: str, table: BlockTable, tokens: int, prompt_hash: bytes) -> None:
        """Takes over `table`."""
        self.end(name)
        self._leases[name] = Lease(table, tokens, prompt_hash, self._timer(name))

    def renew(self, name: str) -> Lease | None:
        if lease := self._leases.get(name):
            lease.expiry.cancel()
            lease.expiry = self._timer(name)
        return lease

    def end(self, name: str) -> None:
        if lease := self._leases.pop(name, None):
            lease.expiry.cancel()
            self._engine.release(lease.table)

    def _timer(self, name: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.seconds, self._expire, name)

    def _expire(self, name: str) -> None:
        log.warning("Nobody collected a prefill within %g s", self.seconds)
        self.end(name)
