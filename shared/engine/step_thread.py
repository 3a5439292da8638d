"""The thread that runs steps. A step leaves the caches cold, and with cold caches an executor's
futures and locks take about 1% of a short one."""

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
    def __init__(self, torch_threads: int = 1) -> None:
        self._torch_threads = torch_threads
        self._queue: SimpleQueue[_Item | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="step", daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.put((work, done))
        return done

    def close(self) -> None:
        """Waits for the work that it was given."""
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        limit_torch_threads(self._torch_threads)
        while item := self._queue.get():
            _carry_out(*item)
            del item  # It would keep its engine alive.


def _carry_out(work: Callable[[], T], done: "asyncio.Future[T]") -> None:
    try:
        settle = partial(done.set_result, work())
    except BaseException as error:
        settle = partial(done.set_exception, error)
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        done.get_loop().call_soon_threadsafe(lambda: None if done.cancelled() else settle())
