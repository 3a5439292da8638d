"""Sends replies, whole or streamed, so that a large one or a slow client holds up no other."""

import asyncio
from collections import deque
from typing import NoReturn

import msgspec
from aiohttp import web

from baton.shared.protocol.pacing import pause

SMALL_BYTES = 16 << 10  # A larger body takes long enough to handle that others may go first.
LARGE_BYTES = 256 << 10  # A larger reply is written in slices of this size.
_LEAST_WRITE = 4 << 10  # A shorter write takes as long as one of this size.


def json_response(payload: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


class ClientGoneError(Exception):
    """The client has left, or has been cut off."""


class EventStream:
    """A streamed reply, by default of server-sent events. A client that stops reading it for
    `send_timeout` seconds is cut off."""

    def __init__(
        self, request: web.Request, send_timeout: float, content_type: str | None = None
    ) -> None:
        content_type = content_type or "text/event-stream; charset=utf-8"
        headers = {"Content-Type": content_type, "Cache-Control": "no-cache"}
        self.response = web.StreamResponse(headers=headers)
        self._request = request
        self._send_timeout = send_timeout
        self._unsent: deque[bytes | memoryview] = deque()

    async def begin(self) -> None:
        await self.send(b"")

    async def send(self, *pieces: bytes) -> None:
        """Cancelling the call loses nothing: the next call first sends what is left."""
        try:
            if len(pieces) == 1 and len(pieces[0]) <= SMALL_BYTES and self._keeps_up():
                await self.response.write(pieces[0])  # It cannot wait, and so needs no timer.
            else:
                self._unsent += pieces
                await self._send_in_slices()
        except (TimeoutError, ConnectionError):
            self.abort()

    def _keeps_up(self) -> bool:
        """Whether the stream has begun, and the system has taken all that was sent so far."""
        transport = self._request.transport
        begun = self.response.prepared and not self._unsent
        return begun and transport is not None and not transport.get_write_buffer_size()

    async def _send_in_slices(self) -> None:
        unsent, written = self._unsent, 0
        while unsent:
            if written >= LARGE_BYTES:
                written = 0
                await pause()
            async with asyncio.timeout(self._send_timeout):
                await self.response.prepare(self._request)  # This does nothing the second time.
                if len(data := unsent.popleft()) > LARGE_BYTES:
                    data = memoryview(data)
                    unsent.appendleft(data[LARGE_BYTES:])
                    data = data[:LARGE_BYTES]
                await self.response.write(data)  # It queues the data before it first waits.
            written += max(len(data), _LEAST_WRITE)

    def abort(self) -> NoReturn:
        if self._request.transport:
            self._request.transport.abort()
        raise ClientGoneError from None


async def send_whole(
    request: web.Request,
    pieces: list[bytes],
    send_timeout: float,
    status: int = 200,
    content_type: str = "application/json",
    headers: dict[str, str] | None = None,
) -> web.StreamResponse:
    """Replies with a body of any size. A large one is sent here, a slice at a time."""
    if (size := sum(map(len, pieces))) <= LARGE_BYTES:
        body = b"".join(pieces)
        return web.Response(body=body, status=status, headers=headers, content_type=content_type)
    stream = EventStream(request, send_timeout, content_type)
    stream.response.set_status(status)
    stream.response.headers.update(headers or {})
    stream.response.content_length = size
    await stream.send(*pieces)
    return stream.response
