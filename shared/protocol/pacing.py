"""Runs long work on an event loop in slices, so that other requests go on meanwhile.

A thread would not do, because parsers and encoders hold the GIL, and a thread cannot be cancelled.
Such work is written as a generator that yields wherever it may be interrupted, at least every few
milliseconds, and returns its result.
"""

import asyncio
import time
import weakref
from collections.abc import Generator
from typing import TypeVar

SLICE_SECONDS = 0.002
STAGGERED = 8  # callers of `stagger` in one turn of the loop

T = TypeVar("T")
Steps = Generator[None, None, T]

_turns = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
_places = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()


async def pause() -> None:
    """Lets the loop run everything else. Paused tasks resume one at a time, so a turn of the loop
    takes no longer when many requests have long work."""
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)


async def stagger() -> None:
    """Comes before short work that hundreds of requests may reach in the same turn of the loop. The
    first few go on at once, and the others in later turns."""
    loop = asyncio.get_running_loop()
    places = _places.get(loop) or _places.setdefault(loop, asyncio.Semaphore(STAGGERED))
    await places.acquire()
    loop.call_soon(places.release)


async def paced(steps: Steps[T]) -> T:
    """Runs `steps` to the end. Work that fits in one slice does not pause at all."""
    deadline = time.perf_counter() + SLICE_SECONDS
    try:
        while True:
            next(steps)
            if time.perf_counter() > deadline:
                await pause()
                deadline = time.perf_counter() + SLICE_SECONDS
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        steps.close()


def at_once(steps: Steps[T]) -> T:
    """Runs `steps` to the end, for a caller that holds up nobody."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result
