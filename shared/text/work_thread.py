"""A thread that exists only while it has work, so that it needs no closing.

A `ThreadPoolExecutor` refuses work once the main thread has ended, but a program that embeds Baton
may go on in another thread.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_IDLE_SECONDS = 0.1  # It outlasts the gap between two steps.

T = TypeVar("T")


class WorkThread:
    """Runs functions one at a time, in order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        done: Future[T] = Future()
        with self._lock:
            self._queue.put((work, done))
            if not self._running:
                threading.Thread(target=self._serve, name=self._name, daemon=False).start()
                self._running = True
        return done

    def _serve(self) -> None:
        while True:
            try:
                _run(*self._queue.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._running = False
                        return


def _run(work: Callable[[], T], done: Future[T]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)
