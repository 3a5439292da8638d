"""Decides when the KV pools give memory back to the system."""

import asyncio
from collections.abc import Callable, Sequence

from baton.shared.kv.pool import BlockPool, Trim

# A pool keeps the memory that it has needed within this time, so steady load reuses its pages.
PERIOD_SECONDS = 1.0
# The most that one trim covers in a pool. Steps run between trims, and so wait for one at most.
TRIM_BYTES, TRIM_BLOCKS = 32 << 20, 4096


class Trimmer:
    """At rest, a pool keeps the memory of `idle_limit` blocks."""

    def __init__(
        self,
        pools: Sequence[BlockPool],
        block_bytes: int,
        wake: Callable[[], None],
        of_states: bool = False,
    ) -> None:
        """`wake` makes an idle engine ask for what is `due`."""
        self._pools, self._of_states = pools, of_states
        self._most = max(1, min(TRIM_BYTES // max(1, block_bytes), TRIM_BLOCKS))
        self._wake = wake
        self._keep: list[int] | None = None  # blocks in each pool, while trims are due
        self._timer: asyncio.TimerHandle | None = None

    def due(self) -> list[Trim]:
        """Returns a trim for each pool, or none. The caller must carry them out before it next
        schedules, and while no step runs."""
        if self._keep:
            pairs = zip(self._pools, self._keep, strict=True)
            before = [pool.extent for pool in self._pools]
            trims = [pool.trim(keep, self._most) for pool, keep in pairs]
            if before != [pool.extent for pool in self._pools]:
                self._wake()
                return [trim._replace(of_states=self._of_states) for trim in trims]
            self._keep = None
        if not self._timer and any(pool.extent > pool.idle_limit for pool in self._pools):
            self._timer = asyncio.get_running_loop().call_later(PERIOD_SECONDS, self._end_period)
        return []

    def _end_period(self) -> None:
        self._keep = [max(pool.idle_limit, pool.recent_peak()) for pool in self._pools]
        self._timer = None
        self._wake()
