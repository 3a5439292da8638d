"""Admission control: whether a server takes on another request."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from baton.shared.protocol.errors import ApiError

RETRY_SECONDS = 1


class Admission:
    def __init__(self, limit: int, has_other_work: Callable[[], bool] = lambda: False) -> None:
        """Draining also waits until `has_other_work` is false, as for a worker's leases."""
        self.draining = False
        self._limit = limit
        self._has_other_work = has_other_work
        self._admitted = 0

    def check_open(self) -> None:
        if self.draining:
            raise ApiError("The server is shutting down.", status=503, retry_after=RETRY_SECONDS)

    @contextlib.contextmanager
    def admit(self, under_way: bool = False) -> Iterator[None]:
        """Counts a request until the block ends. One that was already `under_way` on another
        worker is never turned away for load."""
        self.check_open()
        if self._admitted >= self._limit and not under_way:
            message = f"The server is at its limit of {self._limit} requests. Try again shortly."
            raise ApiError(message, status=429, retry_after=RETRY_SECONDS)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def drain(self, seconds: float) -> None:
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._admitted or self._has_other_work():
                    await asyncio.sleep(0.05)
