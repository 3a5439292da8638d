"""Passes a worker's reply on to the client, without looking into it."""

import asyncio
import time
from typing import NamedTuple

import aiohttp
from aiohttp import web

from baton.router.journal import Entry
from baton.shared.http import request_log
from baton.shared.http.admission import Hold
from baton.shared.http.client_stream import ClientStream
from baton.shared.http.replies import LARGE_BYTES, send_whole
from baton.shared.http.server import HttpOptions
from baton.shared.protocol.activity import TIMES_HEADER
from baton.shared.protocol.routed import CACHED_TOKENS, CLOSING, FRAME_HEADER, FRAMES
from baton.shared.protocol.stream_format import StreamFormat


class WholeReply(NamedTuple):
    """A reply that is not streamed. The client gets none of it until the router has all of it, so
    that another worker can still take over."""

    status: int
    content_type: str
    pieces: list[bytes]

    @classmethod
    async def of(cls, reply: aiohttp.ClientResponse, hold: Hold) -> "WholeReply":
        hold.need(reply_bytes=reply.content_length or 0)
        pieces = [piece async for piece in reply.content.iter_any()]
        return cls(reply.status, reply.content_type, pieces)

    async def send(self, request: web.Request, send_timeout: float) -> web.StreamResponse:
        return await send_whole(request, self.pieces, send_timeout, self.status, self.content_type)


class Relay:
    """One client's reply, which several workers may supply in turn."""

    def __init__(
        self,
        request: web.Request,
        hold: Hold,
        options: HttpOptions,
        form: StreamFormat,
        entry: Entry,
    ) -> None:
        self.entry = entry
        self.sent: list[list[int]] = []  # the tokens of each choice that the client has had
        self.cached_tokens: int | None = None  # as the worker that began the stream counted them
        self.stream = ClientStream(request, options, form)
        self._closing = b""
        self._request = request
        self._hold = hold
        self._send_timeout = options.send_timeout
        self._whole: WholeReply | None = None
        self._record = request_log.record()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sent))

    @property
    def begun(self) -> bool:
        return self.stream.response.prepared

    async def forward(self, reply: aiohttp.ClientResponse) -> None:
        """Passes on whole frames only, and keeps the closing one for `finish`. So wherever the
        reply breaks off, another worker can go on from there."""
        self.entry.note_times(reply.headers.get(TIMES_HEADER, ""))
        takers = {FRAMES: self._take_frames, "text/event-stream": self._take_events}
        if not (take := takers.get(reply.content_type)):
            self._whole = await WholeReply.of(reply, self._hold)
            return
        if not self.sent and (cached := reply.headers.get(CACHED_TOKENS, "")).isdecimal():
            self.cached_tokens = int(cached)
        self._record.first_token = self._record.first_token or time.monotonic()
        await self.stream.begin()
        held = b""
        async for data in reply.content.iter_any():
            ready, held = take(held + data)
            if ready:
                await self.stream.send(ready)
            if len(held) > LARGE_BYTES and reply.content_type == FRAMES:
                await self._pass_long_frame(held, reply)
                held = b""
        self._closing += held

    def note_in_log(self) -> None:
        """Logs the number of output tokens, which is known only if a Baton worker made them."""
        if "prompt_tokens" in self._record.facts:
            self._record.facts["output_tokens"] = self.entry.output_tokens or 0

    async def _pass_long_frame(self, start: bytes, reply: aiohttp.ClientResponse) -> None:
        """A chunk with a prompt's logprobs may be too long to be copied in one go."""
        choice, token, size = FRAME_HEADER.unpack_from(start)
        pieces = [start[FRAME_HEADER.size :]]
        for at in range(len(pieces[0]), size, LARGE_BYTES):
            try:
                pieces.append(await reply.content.readexactly(min(LARGE_BYTES, size - at)))
            except asyncio.IncompleteReadError as error:
                raise aiohttp.ClientPayloadError("The reply ends inside a frame.") from error
        if choice == CLOSING:
            self._closing, self._record.failure = b"".join(pieces), token or None
        else:
            self._note_sent(choice, token)
            await self.stream.send(*pieces)

    def _note_sent(self, choice: int, token: int) -> None:
        while len(self.sent) <= choice:
            self.sent.append([])
        self.sent[choice].append(token)
        self.entry.note_token(choice)

    async def finish(self, closing: bytes | None = None) -> web.StreamResponse:
        """Ends the stream with `closing`, or else as the last worker ended it. A whole reply is
        sent only now."""
        if self._whole and not self.begun:
            return await self._whole.send(self._request, self._send_timeout)
        await self.stream.send(self._closing if closing is None else closing)
        return self.stream.response

    def _take_frames(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the contents of the whole frames, and the bytes after them. The caller sends the
        contents before it next waits, so `sent` is exactly what the client gets."""
        contents, at = [], 0
        while (start := at + FRAME_HEADER.size) <= len(data):
            choice, token, size = FRAME_HEADER.unpack_from(data, at)
            if start + size > len(data):
                break
            at = start + size
            if choice == CLOSING:
                self._closing, self._record.failure = data[start:at], token or None
                continue
            self._note_sent(choice, token)
            contents.append(data[start:at])
        return b"".join(contents), data[at:]

    def _take_events(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the whole server-sent events of a server that is not Baton, and the bytes after
        them. Its lines may end with CRLF."""
        events, separator, rest = data.rpartition(b"\n\n")
        if b"\n\r\n" in rest:
            events, separator, rest = data.rpartition(b"\n\r\n")
        if events:
            self.entry.note_events()
        return events + separator, rest
