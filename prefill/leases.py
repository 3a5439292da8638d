"""Prompts whose KV cache is held, or promised, for a decode worker."""

import asyncio
import contextlib
import contextvars
import logging
import secrets
from collections.abc import Callable

from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.kv.pool import BlockTable
from baton.shared.protocol.sampling import PromptLogprob

log = logging.getLogger(__name__)


class Lease:
    """While its prompt is being computed it reads the sequence's blocks, and holds none itself: a
    hold would defeat preemption."""

    def __init__(
        self, engine: Engine, job: Job, on_ready: Callable[[], None] | None = None
    ) -> None:
        self.name = secrets.token_hex(16)
        self.prompt_hash = job.prompt_hash
        self.context = contextvars.copy_context()  # of its request, for the log
        self.ended = asyncio.Event()
        self._engine = engine
        self._job = job
        self._on_ready = on_ready
        self._sequence = next(job.unstarted)
        self._sequence.on_prefilled = self._hold
        self._held: BlockTable | None = None
        self._started = False
        self._changed = asyncio.Event()
        self._sequence.on_advanced = self._changed.set

    @property
    def table(self) -> BlockTable | None:
        return self._held or self._sequence.table

    @property
    def ready(self) -> int:
        """How many tokens can be pulled."""
        return len(self._job.prompt) if self._held else self._sequence.computed

    @property
    def cached_tokens(self) -> int:
        return self._job.cached_tokens

    @property
    def stuck(self) -> bool:
        """Nothing runs, so only the end of some lease can bring it blocks."""
        return self._started and not self.table and not self._engine.running

    def scores(self, start: int, end: int, alternatives: int) -> list[PromptLogprob] | None:
        asked_for = self._sequence.params.prompt_logprobs == alternatives
        return self._job.scores[start:end] if asked_for and end <= len(self._job.scores) else None

    def start(self) -> None:
        if not self._started and not self.ended.is_set():
            self._started = True
            self._engine.submit(self._sequence)

    async def wait_beyond(self, tokens: int, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.ready <= tokens and not self.ended.is_set():
                    self._changed.clear()
                    await self._changed.wait()

    def end(self) -> None:
        self.ended.set()
        self._changed.set()
        if self._held:
            self._engine.release(self._held)
        self._held = None

    def _hold(self, table: BlockTable) -> None:
        if not self.ended.is_set():
            self._held = table.share(0, len(self._job.prompt))
        if self._on_ready:
            self._on_ready()


class Leases:
    """A lease ends when its collector says so, or when nobody has asked for it in `seconds`."""

    def __init__(self, engine: Engine, seconds: float) -> None:
        self.seconds = seconds
        self._open: dict[str, tuple[Lease, asyncio.TimerHandle]] = {}
        engine.metrics.kv_leases.set_function(self.__len__)

    def __len__(self) -> int:
        return len(self._open)

    def open(self, lease: Lease) -> None:
        timer = asyncio.get_running_loop().call_later(
            self.seconds, self._expire, lease.name, context=lease.context
        )
        self._open[lease.name] = lease, timer

    def renew(self, name: str) -> Lease | None:
        """A stuck lease is left to expire. It may be waiting for a finished one, whose collector
        is in turn waiting for the blocks that this one's collector has reserved."""
        if name not in self._open:
            return None
        lease, timer = self._open[name]
        if not lease.stuck:
            timer.cancel()
            self.open(lease)
        return lease

    def end(self, name: str) -> None:
        if name in self._open:
            lease, timer = self._open.pop(name)
            timer.cancel()
            lease.end()

    def _expire(self, name: str) -> None:
        log.warning("Nobody collected a prefill within %g s", self.seconds)
        self.end(name)
