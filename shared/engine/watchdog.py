"""Tells a step that hangs from one that is merely long.

An honest step can take minutes, so time alone says little. A step has hung if its thread has slept
for the whole timeout, or if it has spent far more time than its tokens can explain.
"""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from baton.shared.engine.plan import StepPlan

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOOKS = 20  # how often a running step is checked within one timeout
_IDLE = 0.001  # A thread that uses less than this share of a core computes nothing.
# A step's work is its tokens, each of which counts once more for so many tokens of context.
_CONTEXT = 4096
# A step may take some timeouts, plus _MARGIN times what its work would take at the last step's
# pace. With several ranks it may take more timeouts, because it may have to move experts.
_TIMEOUTS_ALONE, _TIMEOUTS_WITH_RANKS, _MARGIN = 3, 15, 50
_FIRST_PACE = 0.5  # seconds for a unit of work, until a step has been timed


class StepHungError(Exception):
    """A step will not finish. Its thread cannot be stopped, so the process has to end."""


@dataclass
class _Step:
    result: "asyncio.Future[Any]"
    work: float
    cpu_seconds: float | None = None  # the thread's clock at the last look
    spent: float = 0.0
    sleeping_looks: int = 0


class Watchdog:
    """Watches the steps of one thread from the event loop. It counts its own looks and the thread's
    CPU time, never the clock, so a busy or suspended machine makes no step hang."""

    def __init__(
        self, thread: threading.Thread, timeout: float, alone: bool, on_sleep: Callable[[], None]
    ) -> None:
        """Unless the rank is `alone`, its thread may sleep while it waits for a rank with more
        work. `on_sleep` is called whenever a lone rank's step is found asleep."""
        assert thread.ident is not None
        self._ident = thread.ident
        self._cpu_clock = time.pthread_getcpuclockid(thread.ident)
        self._task = psutil.Process(thread.native_id)
        self._timeout = timeout
        self._interval = timeout / _LOOKS
        self._alone = alone
        self._on_sleep = on_sleep
        self._pace = _FIRST_PACE
        self._step: _Step | None = None
        self._looking = False

    async def guard(self, result: "asyncio.Future[T]", plans: Sequence[StepPlan]) -> T:
        """Waits for the result of the step that runs `plans`, or raises `StepHungError`."""
        batches = [batch for plan in plans for batch in (plan.batch, *plan.later)]
        work = sum(len(batch.tokens) + sum(batch.positions) / _CONTEXT for batch in batches)
        self._step, began = _Step(result, work), time.monotonic()
        if not self._looking:
            self._look_later()
        try:
            return await result
        finally:
            self._step = None
            if work:
                self._pace = (time.monotonic() - began) / work

    def _look_later(self) -> None:
        self._looking = True
        asyncio.get_running_loop().call_later(self._interval, self._look)

    def _look(self) -> None:
        self._looking, step = False, self._step
        if step is None or step.result.done():
            return
        self._observe(step)
        if not (symptom := self._symptom(step)):
            return self._look_later()
        stack = "".join(traceback.format_stack(sys._current_frames()[self._ident]))
        log.error("A step hangs: %s. Its thread is here:\n%s", symptom, stack.rstrip())
        step.result.set_exception(StepHungError(f"A step hangs: {symptom}."))

    def _observe(self, step: _Step) -> None:
        before, step.cpu_seconds = step.cpu_seconds, time.clock_gettime(self._cpu_clock)
        if before is None:
            return
        used = step.cpu_seconds - before
        # A thread that waits for a core or for the disk has another status than sleeping.
        sleeps = self._task.status() == psutil.STATUS_SLEEPING
        step.spent += self._interval if sleeps or not self._alone else used
        idle = sleeps and used < _IDLE * self._interval
        step.sleeping_looks = step.sleeping_looks + 1 if idle and self._alone else 0
        if step.sleeping_looks:
            self._on_sleep()

    def _symptom(self, step: _Step) -> str | None:
        if step.sleeping_looks >= _LOOKS:
            return f"it has computed nothing for {self._timeout:g} s"
        timeouts = _TIMEOUTS_ALONE if self._alone else _TIMEOUTS_WITH_RANKS
        if step.spent > timeouts * self._timeout + _MARGIN * self._pace * step.work:
            return f"it has run for {step.spent:.0f} s, far longer than its tokens need"
        return None
