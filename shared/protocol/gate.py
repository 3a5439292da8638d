"""Holds requests back while a server is paused or changes its weights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Literal, TypeVar

from baton.shared.protocol.errors import ApiError

T = TypeVar("T")

# What a pause does with running requests: it ends them, lets them finish, or freezes them.
PauseMode = Literal["abort", "wait", "keep"]
POLL_SECONDS = 0.005

_unfinished: set["asyncio.Task[Any]"] = set()


class Gate:
    def __init__(self, abort: Callable[[ApiError], None]) -> None:
        """`abort` makes the running requests fail with an error. It is called until they have."""
        self.paused: PauseMode | None = None
        self.running = 0
        self._abort = abort
        self._closures = 0
        self._changed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not (self.paused or self._closures)

    @property
    def refuses(self) -> bool:
        return self.paused in ("abort", "wait")

    async def opened(self) -> None:
        while not self.is_open:
            if self.refuses:
                raise ApiError("The server is paused.", status=503, retry_after=1)
            await self._changed.wait()

    @contextlib.asynccontextmanager
    async def passage(self, planned: bool = False) -> AsyncIterator[None]:
        """Counts a request until the block ends. One that was `planned` before the gate closed
        needs the old weights, so it may join those that are still running."""
        if not (planned and self.running and not self.refuses):
            await self.opened()
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    @contextlib.asynccontextmanager
    async def closed(self, abort: bool = False) -> AsyncIterator[None]:
        """No request runs within the block. New ones wait for its end."""
        self._closures += 1
        try:
            await self._emptied(lambda: True, abort)
            yield
        finally:
            self._closures -= 1
            self._wake()

    def set_paused(self, mode: PauseMode | None) -> None:
        self.paused = mode
        self._wake()

    async def settled(self) -> None:
        """Waits until the pause has done with the running requests, or has been changed."""
        mode = self.paused
        await self._emptied(lambda: self.refuses and self.paused == mode, mode == "abort")

    def check_not_frozen(self) -> None:
        if self.paused == "keep" and self.running:
            raise ApiError(
                "A pause with mode=keep has frozen requests that need the old weights. Resume, "
                "or pause with mode=wait or mode=abort.",
                status=409,
            )

    async def _emptied(self, wanted: Callable[[], bool], abort: bool) -> None:
        while self.running and wanted():
            if abort:
                self._abort(ApiError("The server's operator aborted the request.", status=503))
            await asyncio.sleep(POLL_SECONDS)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


async def to_its_end(work: Coroutine[Any, Any, T]) -> T:
    """Runs work that must not stop halfway, even if its caller leaves."""

    def forget(task: "asyncio.Task[T]") -> None:
        _unfinished.discard(task)
        if not task.cancelled():
            task.exception()

    _unfinished.add(task := asyncio.create_task(work))
    task.add_done_callback(forget)
    return await asyncio.shield(task)
