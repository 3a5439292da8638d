"""Leases. A lease holds or promises one prompt's KV cache for a decode worker, for some time."""

import asyncio
import contextlib
import contextvars
import logging
import secrets
from collections.abc import Callable

from baton.shared.engine.engine import Engine
from baton.shared.engine.sequence_group import SequenceGroup
from baton.shared.kv.pool import BlockTable
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import TokenLogprobs

log = logging.getLogger(__name__)


class Lease:
    """While the prompt is being computed, the lease reads the sequence's blocks without holding
    them, because a hold would defeat preemption. It takes its own hold when the prompt is ready."""

    def __init__(
        self,
        engine: Engine,
        group: SequenceGroup,
        host: str,
        port: int,
        on_ready: Callable[["Lease"], None] = lambda lease: None,
    ) -> None:
        """It gives `group` a ticket, which tells decode to collect at `host` and `port`."""
        self.name = secrets.token_hex(16)
        self.prompt_hash = group.prompt_hash
        self.context = contextvars.copy_context()  # its request's, so that logs have that id
        self.ended = asyncio.Event()
        self._engine = engine
        self._group = group
        self._on_ready = on_ready
        self._held: BlockTable | None = None
        self._started = False
        self._changed = asyncio.Event()
        group.lend(Ticket(host, port, self.name), self._advanced)

    @property
    def table(self) -> BlockTable | None:
        return self._held or self._group.first.table

    @property
    def ready(self) -> int:
        """How many tokens can be pulled."""
        return len(self._group.prompt) if self._held else self._group.first.computed

    @property
    def cached_tokens(self) -> int:
        return self._group.cached_tokens

    @property
    def stuck(self) -> bool:
        """Whether it waits for blocks while nothing runs, so that only the end of another lease
        can free any."""
        return self._started and not self.table and not self._engine.running

    def scores(self, start: int, end: int, alternatives: int) -> list[TokenLogprobs] | None:
        """The prompt's logprobs in that range, or None if they have not been computed."""
        known = self._group.prompt_logprobs
        asked_for = self._group.first.params.prompt_logprobs == alternatives
        return known[start:end] if asked_for and end <= len(known) else None

    def start(self) -> None:
        """Starts computing the prompt, unless that has been done."""
        if not self._started and not self.ended.is_set():
            self._started = True
            self._group.start()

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

    def _advanced(self) -> None:
        sequence, length = self._group.first, len(self._group.prompt)
        if sequence.table and sequence.computed == length and not self.ended.is_set():
            self._held = sequence.table.share(0, length)
            self._on_ready(self)
        self._changed.set()


class Leases:
    """The open leases. One ends when decode releases it, or has not asked for it in `seconds`."""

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
        """Returns the lease and restarts its time, unless it is stuck. A stuck lease must expire:
        it may wait for the blocks of a finished lease, whose decode worker in turn waits for the
        blocks that were reserved there for this one."""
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
