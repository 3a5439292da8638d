"""Renders conversations without holding up the event loop.

A template is a Python program whose time grows with the conversation, in some templates with its
square. So all but short conversations are rendered on a thread, which is watched as it runs.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation

CPU_SECONDS = 10
_CALLS_IN_A_TURN = 1000  # about a millisecond
# A conversation's weight is its size in bytes, plus this much for each message.
_MESSAGE_WEIGHT = 500
_LIGHT, _HEAVY = 20_000, 1_000_000

Render = Callable[[Conversation], str]


class _Interrupted(BaseException):
    """Stops a template. It is no `Exception`, so that nothing catches it before `_watched` does."""


class RenderThreads:
    def __init__(self) -> None:
        # Heavy conversations have a thread of their own, so that the usual ones never wait for one.
        self._usual = ThreadPoolExecutor(1, "template")
        self._heavy = ThreadPoolExecutor(1, "heavy-template")

    async def render(self, render: Render, conversation: Conversation) -> str:
        """Returns the conversation's prompt. Cancelling the call stops the template."""
        weight = _MESSAGE_WEIGHT * len(conversation.messages)
        if weight < _HEAVY:
            weight += len(msgspec.json.encode(conversation))
        if weight < _LIGHT:
            return render(conversation)
        thread, abandoned = self._usual if weight < _HEAVY else self._heavy, threading.Event()
        try:
            return await asyncio.wrap_future(
                thread.submit(_watched, render, conversation, abandoned)
            )
        finally:
            abandoned.set()

    def close(self) -> None:
        for thread in (self._usual, self._heavy):
            thread.shutdown(cancel_futures=True)


def _watched(render: Render, conversation: Conversation, abandoned: threading.Event) -> str:
    """Jinja's sandbox calls a function at every step of a template. This thread's trace function
    sees those calls, and so it can hand over the GIL or end the work."""
    deadline, calls = time.thread_time() + CPU_SECONDS, 0

    def on_call(frame: object, event: str, argument: object) -> None:
        nonlocal calls
        calls += 1
        if calls % _CALLS_IN_A_TURN == 0:
            if abandoned.is_set() or time.thread_time() > deadline:
                raise _Interrupted
            time.sleep(0)

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        return render(conversation)
    except _Interrupted:
        raise ApiError(
            f"The chat template took more than {CPU_SECONDS} s over these "
            f"{len(conversation.messages):,} messages. Send fewer.",
            "messages",
        ) from None
    finally:
        sys.settrace(earlier)
