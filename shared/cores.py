"""Workers on one machine divide its cores among those that have work. Loads no torch.

They share a board with one claim for each: its weight while it computes, and 0 otherwise. The
kernels' thread pool reads it between any two pieces of work (csrc/core_share.h), so cores change
hands within about a millisecond and nobody is asked.
"""

import asyncio
import mmap
import time

ENTRY_BYTES = 8
_WHOLE = 10_000
_POLL_SECONDS = 0.004
# Without a given share, streams take at most this one, and make at most so many steps in the time
# that prefill takes for one. A colocated server would make one.
_USUAL_SHARE = 0.25
_STEPS_A_CHUNK = 3.5
# Its weight in the usual time of a chunk. One slow chunk must not stall the streams.
_NEWEST_CHUNK = 0.25


class ClaimTable:
    """A file of PLACE_BYTES for each worker."""

    def __init__(self, file: int) -> None:
        numbers = memoryview(mmap.mmap(file, 0)).cast("i")
        self.claims = numbers[: len(numbers) // 2]
        self.chunk_ms = numbers[len(numbers) // 2 :]  # each one's usual step, if it has no streams

    def clear(self, index: int) -> None:
        """For a worker without work, or a dead one. Its next prompts may be of another length."""
        self.claims[index] = self.chunk_ms[index] = 0


class CoreShare:
    """One worker's place on the board. Its weight follows its work, so its role may change."""

    def __init__(
        self, table: ClaimTable, index: int, cores: int, decode_share: float | None
    ) -> None:
        self.table = table
        self.index = index
        self.cores = cores
        self._decode_share = decode_share
        self._streaming = False

    def claim(self, streaming: bool) -> None:
        share, self._streaming = self._decode_share or _USUAL_SHARE, streaming
        self.table.claims[self.index] = round(_WHOLE * (share if streaming else 1 - share))

    def release(self) -> None:
        self.table.clear(self.index)

    async def after_step(self, seconds: float) -> None:
        """Streams rest while anybody else has work. More of them gather meanwhile, and a step reads
        the weights once for them all."""
        usual = self.table.chunk_ms[self.index] or 1000 * seconds
        usual += _NEWEST_CHUNK * (1000 * seconds - usual)
        self.table.chunk_ms[self.index] = 0 if self._streaming else round(usual)
        if self._streaming and (rest := self.period(seconds) - seconds) > 0:
            self.release()
            end = time.monotonic() + rest
            while any(self.table.claims) and (left := end - time.monotonic()) > 0:
                await asyncio.sleep(min(left, _POLL_SECONDS))

    def period(self, step_seconds: float) -> float:
        """From one step of streams to the next. Threads come whole, so a share that was rounded up
        is made up for in time."""
        claims = self.table.claims.tolist()  # The rounding mirrors csrc/core_share.h.
        own, before, total = claims[self.index], sum(claims[: self.index]), sum(claims)
        threads = max(1, self.cores * (before + own) // total - self.cores * before // total)
        fair = step_seconds * (threads * total / (self.cores * own))
        chunks = (ms for ms, claim in zip(self.table.chunk_ms, claims, strict=True) if claim)
        return fair if self._decode_share else max(fair, max(chunks) / 1000 / _STEPS_A_CHUNK)
