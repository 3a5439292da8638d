"""A `baton` command that records how long its event loop is held up.

Usage: python -m benchmarks.stalls REPORT_FILE COMMAND...

A stall is the CPU time of one turn of the loop, or that of another thread while it kept the GIL
from the loop. CPU time does not grow when the machine is busy. Stalls above a few
milliseconds are appended to the file, each with the kinds of callback that took most of it.
"""

import asyncio
import gc
import os
import selectors
import sys
import threading
import time
from collections import Counter
from typing import Any

from baton.cli.main import main

LEAST_SECONDS = 0.005
POLL_SECONDS = 0.005


def where(handle: asyncio.Handle) -> str:
    """Names a callback. For a task, it is the innermost place in Baton at which it last waited."""
    callback = handle._callback
    task = getattr(callback, "__self__", None)
    name = getattr(callback, "__qualname__", "")
    step: Any = task.get_coro() if isinstance(task, asyncio.Task) else None
    places = []
    while frame := getattr(step, "cr_frame", None):
        if "aiohttp" not in frame.f_code.co_filename and "asyncio" not in frame.f_code.co_filename:
            places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        step = step.cr_await
    return ">".join(places[-4:]) or name or getattr(step, "__qualname__", "aiohttp")


def watch(report: int) -> None:
    run, select = asyncio.Handle._run, selectors.DefaultSelector.select
    began, collecting = None, 0.0
    nanoseconds, calls = Counter[str](), Counter[str]()

    def timed_run(handle: asyncio.Handle) -> None:
        name, start = where(handle), time.thread_time_ns()
        run(handle)
        nanoseconds[name] += time.thread_time_ns() - start
        calls[name] += 1

    def timed_select(selector: selectors.BaseSelector, timeout: float | None = None) -> Any:
        nonlocal began, collecting
        if threading.current_thread() is not threading.main_thread():
            return select(selector, timeout)
        if began is not None and (spent := time.thread_time() - began) > LEAST_SECONDS:
            most = nanoseconds.most_common(3)
            parts = ", ".join(f"{calls[name]} of {name} {ns / 1e6:.0f} ms" for name, ns in most)
            os.write(report, f"{spent} {parts}, collector {collecting * 1e3:.0f} ms\n".encode())
        ready = select(selector, timeout)
        nanoseconds.clear()
        calls.clear()
        began, collecting = time.thread_time(), 0.0
        return ready

    def time_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal collecting
        collecting += time.thread_time() * (1 if phase == "stop" else -1)

    asyncio.Handle._run = timed_run
    selectors.DefaultSelector.select = timed_select
    gc.callbacks.append(time_collection)
    threading.Thread(target=watch_gil, args=[report], daemon=True).start()


def watch_gil(report: int) -> None:
    """While any thread holds the GIL, this one cannot wake either. It then finds how much CPU time
    the others have had. The step's thread computes without the GIL, so it is left out."""

    def spent() -> dict[threading.Thread, float]:
        skipped = threading.main_thread(), threading.current_thread()
        threads = (t for t in threading.enumerate() if t not in skipped and t.name != "step")
        clocks = {t: time.pthread_getcpuclockid(t.ident) for t in threads if t.ident}
        return {thread: time.clock_gettime(clock) for thread, clock in clocks.items()}

    before = spent()
    while True:
        time.sleep(POLL_SECONDS)
        try:
            now = spent()
        except OSError:  # A thread has just ended.
            continue
        for thread in now.keys() & before.keys():
            if (held := now[thread] - before[thread]) > LEAST_SECONDS + POLL_SECONDS:
                os.write(report, f"{held} the GIL, held by {thread.name}\n".encode())
        before = now


if __name__ == "__main__":
    watch(os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT))
    main(sys.argv[2:])
