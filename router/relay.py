"""Passes a worker's reply on to the client, without looking into it."""

import aiohttp
from aiohttp import web

from baton.shared.http.server import EventStream
from baton.shared.protocol.routed import CLOSING, FRAME_HEADER, FRAMES


class Relay:
    """One client's reply, which several workers may supply in turn."""

    def __init__(self, request: web.Request, send_timeout: float) -> None:
        self.sent: list[list[int]] = []  # the tokens of each choice that the client has had
        self._stream = EventStream(request, send_timeout)
        self._closing = b""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sent))

    @property
    def begun(self) -> bool:
        return self._stream.response.prepared

    async def forward(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        """Passes on whole frames only, and keeps the closing one for `finish`. So wherever the
        reply breaks off, another worker can go on from there."""
        takers = {FRAMES: self._take_frames, "text/event-stream": self._take_events}
        if not (take := takers.get(reply.content_type)):
            return await copy_of(reply)
        await self._stream.begin()
        held = b""
        async for data in reply.content.iter_any():
            ready, held = take(held + data)
            if ready:
                await self._stream.send(ready)
        self._closing += held
        return self._stream.response

    async def finish(self, closing: bytes | None = None) -> web.StreamResponse:
        """Ends the stream with `closing`, or else as the last worker ended it."""
        await self._stream.send(self._closing if closing is None else closing)
        return self._stream.response

    def _take_frames(self, data: bytes) -> tuple[bytes, bytes]:
        """The contents of the whole frames, and the rest. The caller sends the former before it
        next waits, so `sent` is exactly what the client gets."""
        contents, at, sent = [], 0, self.sent
        while (start := at + FRAME_HEADER.size) <= len(data):
            choice, token, size = FRAME_HEADER.unpack_from(data, at)
            if start + size > len(data):
                break
            at = start + size
            if choice == CLOSING:
                self._closing = data[start:at]
                continue
            while len(sent) <= choice:
                sent.append([])
            sent[choice].append(token)
            contents.append(data[start:at])
        return b"".join(contents), data[at:]

    def _take_events(self, data: bytes) -> tuple[bytes, bytes]:
        """The same for a server that is not Baton: its whole server-sent events, and the rest."""
        events, separator, rest = data.rpartition(b"\n\n")
        return events + separator, rest


async def copy_of(reply: aiohttp.ClientResponse) -> web.Response:
    return web.Response(
        body=await reply.read(), status=reply.status, content_type=reply.content_type
    )
