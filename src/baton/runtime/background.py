"""A generation core on a thread of its own, for callers that have no event loop to give it."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import TypeVar

from baton.flags.engine_flags import WorkerOptions
from baton.runtime.core import running_core
from baton.shared.generation.core import Core

T = TypeVar("T")
_WAKE_SECONDS = 1  # A signal that comes just before a wait begins does not interrupt it.
_Started = Future[tuple[Core, asyncio.AbstractEventLoop]]


class BackgroundCore:
    """The thread loads the model, runs the event loop and closes the engine. So the caller's own
    threads and loops are left alone, and Ctrl-C never interrupts the engine's bookkeeping. The
    engine also closes when this object is collected, and when the interpreter exits."""

    def __init__(self, options: WorkerOptions) -> None:
        started, stop = _Started(), Future[None]()
        thread = threading.Thread(target=_host, args=(options, started, stop), name="baton")
        thread.daemon = True  # Otherwise the interpreter would wait for it before closing it.
        thread.start()
        try:
            self._running: tuple[Core, asyncio.AbstractEventLoop] | None = started.result()
        except BaseException:
            stop.cancel()
            raise
        self._thread, self._pid = thread, os.getpid()
        self._stop = weakref.finalize(self, _stop, stop, thread)

    @property
    def core(self) -> Core:
        return self._open()[0]

    def run(self, work: Callable[[Core], Awaitable[T]]) -> T:
        """Waits for `work` on the core's event loop. An interrupted wait cancels the work."""
        core, loop = self._open()

        left = Future[None]()  # It exists before the work does, so no interrupt comes between them.
        try:
            done = asyncio.run_coroutine_threadsafe(_until(left, lambda: work(core)), loop)
            while not done.done():
                with contextlib.suppress(TimeoutError):
                    done.exception(_WAKE_SECONDS)
            return done.result()
        except CancelledError:
            raise RuntimeError("The engine was closed while it had work.") from None
        finally:
            left.cancel()

    def close(self) -> None:
        self._running = None
        self._stop()
        self._thread.join()

    def _open(self) -> tuple[Core, asyncio.AbstractEventLoop]:
        if self._running is None:
            raise RuntimeError("The engine has been closed.")
        if os.getpid() != self._pid:
            raise RuntimeError("The engine's threads did not survive a fork. Create it after one.")
        return self._running


async def _until(left: Future[None], work: Callable[[], Awaitable[T]]) -> T:
    """Runs `work`, and cancels it if `left` is cancelled first."""
    task, watch = asyncio.current_task(), asyncio.wrap_future(left)
    assert task is not None
    watch.add_done_callback(lambda _: task.cancel())
    try:
        return await work()
    finally:
        watch.cancel()


def _stop(stop: Future[None], thread: threading.Thread) -> None:
    """Ends the core's thread. The garbage collector may call this on one of the engine's own
    threads, so only the main thread waits for the end."""
    stop.cancel()
    if threading.current_thread() is threading.main_thread():
        thread.join()


def _host(options: WorkerOptions, started: _Started, stop: Future[None]) -> None:
    try:
        with running_core(options) as core:
            asyncio.run(_serve(core, started, stop))
    except BaseException as error:
        with contextlib.suppress(InvalidStateError):
            return started.set_exception(error)
        raise


async def _serve(core: Core, started: _Started, stop: Future[None]) -> None:
    """Runs the engine until `stop` is cancelled. The loop outlives a failed engine, so that every
    later request gets its error."""
    stepping = asyncio.create_task(core.engine.run())
    started.set_result((core, asyncio.get_running_loop()))
    await asyncio.wait([asyncio.wrap_future(stop)])
    stepping.cancel()
    await asyncio.gather(stepping, return_exceptions=True)
