"""Leases. A lease holds or promises one prompt's KV cache for a decode worker, for some time."""

import asyncio
import contextlib
import contextvars
import logging
import secrets

from baton.shared.engine.engine import Engine
from baton.shared.engine.scheduler import Scheduler
from baton.shared.engine.sequence_group import SequenceGroup
from baton.shared.kv.pool import BlockTable
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import TokenLogprobs

log = logging.getLogger(__name__)


class Lease:
    """While the prompt is being computed, the lease reads the sequence's blocks without holding
    them, because a hold would defeat preemption. It takes its own hold when the prompt is ready."""

    def __init__(self, leases: "Leases", group: SequenceGroup, host: str, port: int) -> None:
        """It gives `group` a ticket, which tells decode to collect at `host` and `port`."""
        self.name = secrets.token_hex(16)
        self.prompt_hash = group.prompt_hash
        self.request = group.request
        self.context = contextvars.copy_context()  # its request's, so that logs have that id
        self.ended = asyncio.Event()
        self.held: BlockTable | None = None
        self.claimed = False  # Decode has reserved its own blocks, and is fetching the prompt.
        self._leases = leases
        self._group = group
        self._started = False
        self._changed = asyncio.Event()
        group.lend(Ticket(host, port, self.name), self)

    @property
    def table(self) -> BlockTable | None:
        first = self._group.first
        return self.held or (first.table if first else None)

    @property
    def ready(self) -> int:
        """How many tokens can be pulled."""
        if self.held:
            return len(self._group.prompt)
        return self._group.first.computed if self._group.first else 0

    @property
    def cached_tokens(self) -> int:
        return self._group.cached_tokens

    def waits_in(self, replica: int) -> bool:
        """Returns whether its prompt is queued for that replica's blocks."""
        first = self._group.first
        return first is not None and first.replica == replica and not self.table

    def scores(self, start: int, end: int, alternatives: int) -> list[TokenLogprobs] | None:
        """Returns the prompt's logprobs in that range, or None if they have not been computed."""
        known = self._group.prompt_logprobs
        asked_for = self._group.sampling.prompt_logprobs == alternatives
        return known[start:end] if asked_for and end <= len(known) else None

    def start(self) -> None:
        """Starts computing the prompt, unless that has been done."""
        if not self._started and not self.ended.is_set():
            self._started = True
            self._group.start()

    def claim(self) -> None:
        self.claimed = True
        self.start()

    async def wait_beyond(self, tokens: int, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.ready <= tokens and not self.ended.is_set():
                    self._changed.clear()
                    await self._changed.wait()

    def end(self) -> None:
        self.ended.set()
        self._changed.set()
        if self.held:
            self._leases.engine.release(self.held)
            self.held = None
        else:
            self._group.close()  # Nobody will fetch what is left to compute.

    def advanced(self) -> None:
        sequence, length = self._group.first, len(self._group.prompt)
        assert sequence is not None
        if sequence.table and sequence.computed == length and not self.ended.is_set():
            self.held = sequence.table.share(0, length)
            self._leases.open(self)
        self._changed.set()

    def closed(self, answered: bool) -> None:
        if answered:
            self._leases.renew(self.name)
        else:
            self._leases.end(self.name)


class Leases:
    """The open leases. One ends when decode releases it, or has not asked for it in `seconds` since
    its ticket was given out. One also ends at once if it could be part of a cycle of waiting, and
    decode then computes its prompt."""

    def __init__(self, engine: Engine, seconds: float) -> None:
        self.engine = engine
        self.seconds = seconds
        self._open: dict[str, Lease] = {}  # oldest first
        self._timers: dict[str, asyncio.TimerHandle] = {}  # of those whose tickets are given out
        engine.metrics.kv_leases.set_function(self.__len__)
        for scheduler in engine.schedulers:
            scheduler.on_stall = self._break_cycle

    def __len__(self) -> int:
        return len(self._open)

    def open(self, lease: Lease) -> None:
        """Makes a lease known by its name. It cannot expire until it has first been renewed."""
        self._open[lease.name] = lease

    def renew(self, name: str) -> Lease | None:
        """Returns the lease and restarts its time."""
        if lease := self._open.get(name):
            self._stop_timer(name)
            self._timers[name] = asyncio.get_running_loop().call_later(
                self.seconds, self._expire, name, context=lease.context
            )
        return lease

    def end(self, name: str) -> None:
        if lease := self._open.pop(name, None):
            self._stop_timer(name)
            lease.end()

    def end_all(self) -> None:
        for name in list(self._open):
            self.end(name)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()

    def _expire(self, name: str) -> None:
        log.warning("Nobody collected a prefill within %g s", self.seconds)
        self.end(name)

    def _break_cycle(self, stalled: Scheduler) -> bool:
        """Ends a lease that could keep a replica stalled for ever. Returns whether it did."""
        if self.engine.kv.holds_blocks or (self.engine.disk and self.engine.disk.holds_blocks):
            return False  # Those blocks come back when the copy ends.
        if lease := self._in_cycle(stalled):
            message = "A lease ends early, because the KV pool is too full to wait for it"
            lease.context.copy().run(log.warning, message)
            self.end(lease.name)
        return lease is not None

    def _in_cycle(self, stalled: Scheduler) -> Lease | None:
        """Nothing runs on a replica, and its queue waits for blocks. Returns a lease to end, or
        None if those blocks are sure to be freed without the queue's help."""
        replica, newest_first = stalled.pool.replica, list(reversed(self._open.values()))
        holding = [each for each in newest_first if each.held and each.held.replica == replica]
        if any(lease.claimed for lease in holding):
            return None  # Its transfer needs nothing more from either pool.
        for lease in newest_first:
            if lease.claimed and lease.waits_in(replica):
                return lease  # It ties up blocks at decode, which the holders here may wait for.
        if stalled.borrows:
            return next(iter(holding), None)  # The queue ties up blocks at another worker.
        if not all(map(self._is_held_up, holding)):
            return None  # By the two rules above, its decode worker will find blocks for it.
        return next(iter(holding), None)

    def _is_held_up(self, lease: Lease) -> bool:
        """Returns whether the lease's ticket can be given out only after a queue has moved. An
        outside proxy gets a request's tickets together, once all its prompts are computed."""
        queued = any(each.has_queued(lease.request) for each in self.engine.schedulers)
        return queued and lease.name not in self._timers
