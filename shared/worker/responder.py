"""Answers a task over HTTP: whole, as a client's stream, or as frames for the router."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from baton.shared.dialects.dialect import Dialect, Reply
from baton.shared.engine.sequence_group import SequenceGroup
from baton.shared.engine.timeline import Timeline
from baton.shared.generation.core import Core
from baton.shared.http import request_log
from baton.shared.http.server import EventStream, json_response, own_address
from baton.shared.protocol import activity, routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken
from baton.shared.protocol.handoff import FIELD, RemoteDecode
from baton.shared.protocol.task import Task
from baton.shared.worker.roles import Handoff, Roles


class Responder:
    def __init__(self, core: Core, roles: Roles, send_timeout: float) -> None:
        # For the live page: the latest prompts that were answered here, with their requests' ids.
        self.recent: deque[tuple[str, Timeline]] = deque(maxlen=activity.RECENT)
        self._core = core
        self._roles = roles
        self._send_timeout = send_timeout

    async def respond(
        self,
        http: web.Request,
        dialect: Dialect,
        task: Task,
        handoffs: Sequence[Handoff],
        sent: list[list[int]] | None = None,
    ) -> web.StreamResponse:
        """`handoffs` has one entry for each prompt. Only the router gives `sent`, the tokens that
        its client has had, and so a stream then goes out as frames."""
        if len(handoffs) != len(task.prompts):
            raise ApiError(f"{FIELD} is for another number of prompts.", FIELD)

        def start(number: int, group: SequenceGroup) -> None:
            self._roles.start(group, handoffs[number], own_address(http))
            if not isinstance(handoffs[number], RemoteDecode):
                self.recent.append((request_log.current(), group.timeline))

        request_log.log.info("%d prompt tokens", sum(len(each.tokens) for each in task.prompts))
        reply = dialect.reply(task, self._core.text.tokenizer.token_bytes)
        async with contextlib.aclosing(self._core.generator.generate(task, start, sent)) as events:
            if not task.stream:
                return json_response(reply.whole([event async for event in events]))
            return await self._stream(http, dialect, reply, events, framed=sent is not None)

    async def _stream(
        self,
        http: web.Request,
        dialect: Dialect,
        reply: Reply,
        events: AsyncIterator[Event],
        framed: bool,
    ) -> web.StreamResponse:
        """The headers wait for the first token, so that an earlier failure gets its own status."""
        stream = EventStream(http, self._send_timeout, routed.FRAMES if framed else None)
        try:
            async for event in events:
                chunk = reply.chunk(event)
                if isinstance(event, NewToken) and not event.replayed:
                    await stream.send(
                        routed.frame(chunk, event.choice, event.token) if framed else chunk
                    )
            closing = reply.closing()
        except ApiError as error:
            if not stream.response.prepared:
                raise
            if framed and error.status == 503:
                stream.abort()  # The router then takes the request to another worker.
            closing = dialect.stream_error(error)
        await stream.send(routed.frame(closing) if framed else closing)
        return stream.response
