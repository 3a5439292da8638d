"""Closes a connection whose client takes too long over a request's headers.

aiohttp has only a limit on the time between requests. That must be long, since a proxy keeps its
idle connections, so it cannot serve as this one.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from aiohttp import web


class HeaderDeadline(asyncio.Protocol):
    """Passes everything on to aiohttp's protocol. The time runs from the start of the connection,
    and after each reply from the next byte."""

    def __init__(
        self, inner: asyncio.Protocol, seconds: float, warn: Callable[[str], None]
    ) -> None:
        self._inner = inner
        self._seconds = seconds
        self._warn = warn
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._answering = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._start()
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not (self._answering or self._timer):
            self._start()
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop()
        self._transport = None
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        self._stop()
        self._answering = True
        try:
            yield
        finally:
            self._answering = False

    def _start(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def _stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _expire(self) -> None:
        if self._transport:
            self._warn(f"A client sent no whole headers in {self._seconds:g} s, and was cut off.")
            self._transport.abort()


def suspended(request: web.Request) -> contextlib.AbstractContextManager[None]:
    """Stops the deadline while a request is being handled, since its headers have arrived."""
    protocol = request.transport.get_protocol() if request.transport else None
    return (
        protocol.answering() if isinstance(protocol, HeaderDeadline) else contextlib.nullcontext()
    )
