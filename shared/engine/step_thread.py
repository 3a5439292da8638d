"""The thread that runs steps, off the event loop.

It is not a `ThreadPoolExecutor`: a step leaves the processor's caches cold, and then an executor's
futures and locks take about 1% of a short step.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from baton.shared.torch_threads import limit_torch_threads

T = TypeVar("T")
_Item = tuple[Callable[[], Any], asyncio.Future[Any]]


class StepThread:
    """Runs functions one at a time on its own thread, where torch uses `torch_threads` threads."""

    def __init__(self, torch_threads: int = 1) -> None:
        self._torch_threads = torch_threads
        self._queue: SimpleQueue[_Item | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="step", daemon=True)
        self.thread.start()

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """Queues `work`, and returns a future of the running loop for its result."""
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put((work, done))
        return done

    def close(self) -> None:
        """Waits for all queued work, and ends the thread."""
        self._queue.put(None)
        self.thread.join()

    def _serve(self) -> None:
        limit_torch_threads(self._torch_threads)
        while item := self._queue.get():
            _run_and_report(*item)
            del item  # While the thread waits, the item would keep its engine alive.


def _run_and_report(work: Callable[[], T], done: "asyncio.Future[T]") -> None:
    try:
        settle = partial(done.set_result, work())
    except BaseException as error:
        settle = partial(done.set_exception, error)
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        done.get_loop().call_soon_threadsafe(lambda: None if done.done() else settle())
