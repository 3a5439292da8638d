"""Answers a task over HTTP: whole, as a client's stream, or as frames for the router."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec
from aiohttp import web

from baton.shared.dialects.dialect import Dialect, Reply
from baton.shared.engine.sequence_group import SequenceGroup
from baton.shared.engine.timeline import Timeline
from baton.shared.generation.core import Core
from baton.shared.http import request_log
from baton.shared.http.admission import Hold
from baton.shared.http.client_stream import ClientStream
from baton.shared.http.replies import EventStream, send_whole
from baton.shared.http.server import HttpOptions, own_address
from baton.shared.protocol import activity, cost, routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.handoff import FIELD
from baton.shared.protocol.limits import MAX_REPLY_BYTES
from baton.shared.protocol.pacing import paced, pause
from baton.shared.protocol.task import Task
from baton.shared.worker.roles import Handoff, Roles

# Events that are ready, as in a replay, come without a wait. So many are rendered between pauses.
_EVENTS_A_TURN = 128


class Responder:
    def __init__(self, core: Core, roles: Roles, options: HttpOptions) -> None:
        self._core = core
        self._roles = roles
        self._options = options

    def reserve(self, dialect: Dialect, task: Task, hold: Hold) -> Reply:
        """Counts what the task will cost towards `hold`, and returns the reply to render it."""
        reply = dialect.reply(task, self._core.text.tokenizer.token_bytes)
        size = reply.repeated_bytes() + self._core.generator.expert_bytes(task)
        if task.stream:
            size = min(size, MAX_REPLY_BYTES)
        else:
            tokens = cost.expected_tokens(task, self._core.engine.max_model_len)
            cost.check_reply_size(size := size + tokens * cost.token_bytes(task.sampling.logprobs))
        prompt_tokens = sum(len(prompt.tokens) for prompt in task.prompts)
        hold.need(prompt_tokens=prompt_tokens, samples=task.choices, reply_bytes=size)
        return reply

    async def respond(
        self,
        http: web.Request,
        hold: Hold,
        dialect: Dialect,
        task: Task,
        handoffs: Sequence[Handoff],
        sent: list[list[int]] | None = None,
        cached_tokens: int | None = None,
    ) -> web.StreamResponse:
        """`handoffs` has one entry for each prompt. Only the router gives `sent`, the tokens that
        its client has had, and so a stream then goes out as frames. The reply keeps the
        `cached_tokens` of the worker that has sent those."""
        if len(handoffs) != len(task.prompts):
            raise ApiError(f"{FIELD} is for another number of prompts.", FIELD)

        headers: dict[str, str] = {}
        groups: list[SequenceGroup] = []
        timelines: list[Timeline] = []

        def note_times() -> None:
            if sent is not None and (times := Timeline.summary(timelines)):
                headers[activity.TIMES_HEADER] = msgspec.json.encode(times).decode()

        def note_failure(cause: str) -> None:
            headers.update(routed.transfer_failure(cause))

        def start(number: int, group: SequenceGroup) -> None:
            groups.append(group)
            self._roles.start(group, handoffs[number], own_address(http), note_failure)
            timelines.append(group.timeline)

        reply = self.reserve(dialect, task, hold)
        if sent:  # After a failover, many replays arrive at once.
            await pause()
        generating = self._core.generator.generate(task, start, sent, cached_tokens)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(_note_in_log, task, groups)
            events = await stack.enter_async_context(contextlib.aclosing(generating))
            if task.stream and sent is None:
                stream = ClientStream(http, self._options, dialect.stream, task)
                with stream.kept_alive():
                    return await _stream(stream, dialect, task, reply, events, headers, note_times)
            if task.stream:
                frames = EventStream(http, self._options.send_timeout, routed.FRAMES)
                return await _stream(frames, dialect, task, reply, events, headers, note_times)
            await _add_all(reply, events, cost.token_bytes(task.sampling.logprobs), hold)
        body = await paced(reply.body())
        note_times()
        return await send_whole(http, body, self._options.send_timeout, headers=headers)


def _note_in_log(task: Task, groups: list[SequenceGroup]) -> None:
    """Adds the token counts to the request's log line, and the times of its first prompt."""
    record, timelines = request_log.record(), [group.timeline for group in groups]
    record.facts |= {
        "prompt_tokens": sum(len(prompt.tokens) for prompt in task.prompts),
        "cached_tokens": sum(group.cached_tokens for group in groups),
        "output_tokens": sum(timeline.generated for timeline in timelines),
    }
    if reasons := {reason for timeline in timelines for reason in timeline.finish_reasons}:
        record.facts["finish_reason"] = ",".join(sorted(reasons))
    if timelines:
        record.first_token = timelines[0].first_token
        record.facts["queue_seconds"] = timelines[0].queue_seconds
    groups.clear()  # A group may refer back to this list, and a cycle would keep its memory.


async def _stream(
    stream: EventStream,
    dialect: Dialect,
    task: Task,
    reply: Reply,
    events: AsyncIterator[Event],
    headers: dict[str, str],
    note_times: Callable[[], None],
) -> web.StreamResponse:
    """The headers wait for the first token, so that an earlier failure gets its own status."""
    framed, rendered, status = not isinstance(stream, ClientStream), 0, 0
    try:
        async for event in events:
            long = reply.repeats_prompt(event)
            pieces = await paced(reply.chunk_in_steps(event)) if long else [reply.chunk(event)]
            if isinstance(event, NewToken) and not event.replayed:
                if framed:
                    size = sum(map(len, pieces))
                    header = routed.FRAME_HEADER.pack(event.choice, event.token, size)
                    pieces[0] = header + pieces[0]
                if not stream.response.prepared:
                    note_times()
                    stream.response.headers.update(headers)
                await stream.send(*pieces)
            elif isinstance(event, PromptComputed) and framed and len(task.prompts) == 1:
                headers[routed.CACHED_TOKENS] = str(event.cached_tokens)
            if long or (rendered := rendered + 1) % _EVENTS_A_TURN == 0:
                await _give_way(long or (isinstance(event, NewToken) and event.replayed))
        closing = reply.closing()
    except ApiError as error:
        if not stream.response.prepared:
            raise
        request_log.record().note_error(status := error.status, error.param)
        if framed and error.status == 503:
            stream.abort()  # The router then takes the request to another worker.
        closing = dialect.stream.failure(error, task, reply.events)
    await stream.send(routed.frame(closing, token=status) if framed else closing)
    return stream.response


async def _add_all(
    reply: Reply, events: AsyncIterator[Event], token_bytes: int, hold: Hold
) -> None:
    """Builds a whole reply. One that grows past what was reserved must find room as it goes."""
    rendered, size = 0, reply.repeated_bytes()
    async for event in events:
        long = reply.repeats_prompt(event)
        await paced(reply.add(event))
        size += token_bytes * isinstance(event, NewToken)
        if (rendered := rendered + 1) % _EVENTS_A_TURN == 0 or long:
            cost.check_reply_size(size)
            hold.need(reply_bytes=size)
            await _give_way(long)


async def _give_way(long_work: bool) -> None:
    """Lets the event loop run. Only long work queues behind other requests' long work."""
    await (pause() if long_work else asyncio.sleep(0))
