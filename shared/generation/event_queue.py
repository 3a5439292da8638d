"""Carries one request's events from the engine to their reader."""

import asyncio
from collections.abc import Callable

from baton.shared.engine.request import Request
from baton.shared.protocol.events import Event

MAX_BACKLOG = 4096  # events, and those of one more step


class EventQueue:
    """When the reader falls too far behind, the request leaves the engine's steps and gives up its
    blocks. It goes on once the reader has caught up."""

    def __init__(self, wake: Callable[[], None], priority: int = 0) -> None:
        """`wake` makes an idle engine schedule again."""
        self.request = Request(priority)
        self._wake = wake
        self._events: asyncio.Queue[Event | BaseException] = asyncio.Queue()

    def put(self, event: Event | BaseException) -> None:
        self._events.put_nowait(event)
        if self._events.qsize() >= MAX_BACKLOG:
            self.request.lagging = True

    async def get(self) -> Event:
        """Returns the next event, or raises it if it is an error."""
        if self.request.lagging and self._events.empty():
            self.request.lagging = False
            self._wake()
        if isinstance(event := await self._events.get(), BaseException):
            raise event
        return event
