"""Divides a machine's cores among those of its workers that have work. Loads no torch.

The workers share a table in memory with one claim each: a weight while the worker computes, and 0
otherwise. The kernels' thread pool reads the table between any two tasks (csrc/core_share.h), so
cores change hands within about a millisecond and without any message.
"""

import asyncio
import mmap
import time

ENTRY_BYTES = 8
# A claim is a share of this.
_WHOLE = 10_000
_POLL_SECONDS = 0.004
# Without --decode-share, decoding takes at most this share of the cores, and makes at most so many
# steps in the time that prefill takes for one chunk. A colocated server would make one.
_USUAL_SHARE = 0.5
_STEPS_A_CHUNK = 7
# The newest chunk's weight in the moving average of a chunk's time. It is small, so that one slow
# chunk does not stall the streams.
_NEWEST_CHUNK = 0.25


class ClaimTable:
    """The workers' claims, mapped from a file that has ENTRY_BYTES for each worker."""

    def __init__(self, file: int) -> None:
        numbers = memoryview(mmap.mmap(file, 0)).cast("i")
        self.claims = numbers[: len(numbers) // 2]
        # each worker's average step time, or 0 while it is decoding
        self.chunk_ms = numbers[len(numbers) // 2 :]

    def clear(self, index: int) -> None:
        """Resets the entry of a worker that is idle, hung or dead. Its step time goes too, because
        its next prompts may be of another length."""
        self.claims[index] = self.chunk_ms[index] = 0


class CoreShare:
    """One worker's entry in the table. Its weight follows its work, so its role may change."""

    def __init__(
        self, table: ClaimTable, index: int, cores: int, decode_share: float | None
    ) -> None:
        self.table = table
        self.index = index
        self.cores = cores
        self._decode_share = decode_share
        self._decoding = False
        self._weight = 0  # The table's copy is cleared if the worker or its step seems to hang.

    @property
    def contended(self) -> bool:
        """Whether another worker has work."""
        return any(claim for at, claim in enumerate(self.table.claims) if at != self.index)

    def claim(self, decoding: bool) -> None:
        """Claims cores for a step. `decoding` says whether the step decodes any sequence."""
        share, self._decoding = self._decode_share or _USUAL_SHARE, decoding
        self._weight = round(_WHOLE * (share if decoding else 1 - share))
        self.table.claims[self.index] = self._weight

    def release(self) -> None:
        self.table.clear(self.index)

    async def after_step(self, seconds: float) -> None:
        """Records a step's time. After a decoding step, it also pauses while another worker has
        work. More streams gather meanwhile, and the next step reads the weights once for them all.
        """
        usual = self.table.chunk_ms[self.index] or 1000 * seconds
        usual += _NEWEST_CHUNK * (1000 * seconds - usual)
        self.table.chunk_ms[self.index] = 0 if self._decoding else round(usual)
        if self._decoding and (rest := self.period(seconds) - seconds) > 0:
            self.release()
            end = time.monotonic() + rest
            while self.contended and (left := end - time.monotonic()) > 0:
                await asyncio.sleep(min(left, _POLL_SECONDS))

    def period(self, step_seconds: float) -> float:
        """Returns the seconds from the start of one decoding step to the next. Threads come whole,
        so a share that was rounded up to a thread is made up for with a longer pause."""
        claims = self.table.claims.tolist()  # The rounding mirrors csrc/core_share.h.
        claims[self.index] = self._weight
        own, before, total = self._weight, sum(claims[: self.index]), sum(claims)
        threads = max(1, self.cores * (before + own) // total - self.cores * before // total)
        fair = step_seconds * (threads * total / (self.cores * own))
        chunks = (ms for ms, claim in zip(self.table.chunk_ms, claims, strict=True) if claim)
        return fair if self._decode_share else max(fair, max(chunks) / 1000 / _STEPS_A_CHUNK)
