"""The stream of an answer, on the server that its client talks to."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from aiohttp import web

from baton.shared.http.replies import ClientGoneError, EventStream
from baton.shared.http.server import HttpOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.stream_format import StreamFormat
from baton.shared.protocol.task import Task


class ClientStream(EventStream):
    """It begins with its first token or its first keep-alive. So a request that fails soon gets the
    HTTP status of its error, and one that takes long is not taken for dead."""

    def __init__(
        self,
        request: web.Request,
        options: HttpOptions,
        form: StreamFormat,
        task: Task | None = None,
    ) -> None:
        super().__init__(request, options.send_timeout)
        self.task = task  # There are no keep-alives while it is None.
        self._form = form
        self._interval = options.sse_keep_alive_interval
        self._events = 0
        self._opened = False
        self._silent_since = time.monotonic()
        self._waking: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def send(self, *pieces: bytes) -> None:
        if not self._opened:
            self._opened = True
            if self.task:
                pieces = self._form.opening(self.task), *pieces
        for piece in filter(None, pieces):
            self._events += piece.count(b"\n\n")
            self._silent_since = time.monotonic()
        await super().send(*pieces)

    def failure(self, error: ApiError) -> bytes:
        """What ends the stream with `error`."""
        return self._form.failure(error, self.task, self._events)

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        if self._interval:
            self._wake_in(self._interval)
        try:
            yield
        finally:
            if self._waking:
                self._waking.cancel()
                self._waking = None

    def _wake_in(self, seconds: float) -> None:
        """Most streams end before their timer does, and so never need a task."""

        def wake() -> None:
            self._waking = asyncio.create_task(self._break_silence())

        self._waking = asyncio.get_running_loop().call_later(seconds, wake)

    async def _break_silence(self) -> None:
        left = self._silent_since + self._interval - time.monotonic()
        with contextlib.suppress(ClientGoneError):
            if left <= 0 and (task := self.task) and task.stream and not self._unsent:
                await self.begin()
                await super().send(self._form.keep_alive(task, self._events))
            self._wake_in(left if left > 0 else self._interval)
