"""From a worker's reply to the client's."""

import aiohttp
from aiohttp import web

from baton.shared.http.server import EventStream
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.replies import DONE, event
from baton.shared.protocol.routed import END_MARK, TOKEN_MARK


class Relay:
    """One client's reply, which several workers may supply in turn."""

    def __init__(self, request: web.Request, send_timeout: float) -> None:
        self.sent: list[list[int]] = []  # the tokens of each choice
        self._stream = EventStream(request, send_timeout)
        self._ending = b""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sent))

    @property
    def begun(self) -> bool:
        return self._stream.response.prepared

    async def forward(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        """Whole events only, and the closing ones only together, so another worker can go on."""
        if reply.content_type != "text/event-stream":
            return await copy_of(reply)
        await self._stream.begin()
        held = b""
        async for data in reply.content.iter_any():
            held += data
            if (cut := held.find(END_MARK)) < 0:
                cut = held.rfind(b"\n\n") + 2 if b"\n\n" in held else 0
            events, held = held[:cut], held[cut:]
            if events:
                await self._stream.send(self._unmarked(events))
        self._ending = held.removeprefix(END_MARK)
        return self._stream.response

    async def finish(self, error: ApiError | None = None) -> web.StreamResponse:
        await self._stream.send(event(error.body()) + DONE if error else self._ending)
        return self._stream.response

    def _unmarked(self, events: bytes) -> bytes:
        """The caller sends them before it next waits, so `sent` is what the client gets."""
        pieces = TOKEN_MARK.split(events)
        for choice, token in zip(map(int, pieces[1::3]), map(int, pieces[2::3]), strict=True):
            while len(self.sent) <= choice:
                self.sent.append([])
            self.sent[choice].append(token)
        return b"".join(pieces[::3])


async def copy_of(reply: aiohttp.ClientResponse) -> web.Response:
    return web.Response(
        body=await reply.read(), status=reply.status, content_type=reply.content_type
    )
