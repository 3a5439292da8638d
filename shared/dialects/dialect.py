"""What an API must provide to be served. A dialect knows JSON, but neither HTTP nor the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.shared.protocol.body import Body
from baton.shared.protocol.events import Event, NewToken
from baton.shared.protocol.pacing import Steps, at_once
from baton.shared.protocol.request import GenerationRequest
from baton.shared.protocol.stream_format import StreamFormat
from baton.shared.protocol.task import Task

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


def ended_by_model(last: NewToken, task: Task) -> bool:
    """Whether the model ended the answer itself, so that a tool call in it is whole. Its own end
    tokens count even if the client has also listed them as stop tokens."""
    stop = last.stop_reason
    return last.finish_reason == "stop" and (stop is None or stop in task.sampling.end_tokens)


class Reply(ABC):
    """Renders one task's events, either as a stream or as one whole reply.

    After a failover, a new worker renders the earlier tokens again and discards the result. So what
    is rendered must depend on the task and its events alone, and only a token may yield a chunk.

    Whatever takes time in proportion to a prompt or to a whole answer is done in `Steps`.
    """

    events = 0  # how many the stream has had, if its format numbers them

    @abstractmethod
    def repeated_bytes(self) -> int:
        """About how much of the reply repeats the prompts: their text, ids or logprobs."""

    @abstractmethod
    def repeats_prompt(self, event: Event) -> bool:
        """Whether `event` brings a prompt into the reply, which may take long."""

    @abstractmethod
    def chunk(self, event: Event) -> bytes:
        """The server-sent events that a stream gets for `event`."""

    @abstractmethod
    def chunk_in_steps(self, event: Event) -> Steps[list[bytes]]:
        """The pieces of `chunk(event)`."""

    @abstractmethod
    def closing(self) -> bytes:
        """What ends a stream that went well."""

    @abstractmethod
    def add(self, event: Event) -> Steps[None]:
        """Takes the next event of a request that is not streamed."""

    @abstractmethod
    def body(self) -> Steps[list[bytes]]:
        """The pieces of the reply's JSON, once every event has been added."""

    def whole(self, events: list[Event]) -> Json:
        """The reply to a request that is not streamed, for a caller that holds up nobody."""
        for event in events:
            at_once(self.add(event))
        return msgspec.json.decode(b"".join(at_once(self.body())), type=Json)


@dataclass(frozen=True)
class Dialect:
    route: str
    prompt_field: str  # The router places a request by this field's beginning.
    parse: Callable[[Body], GenerationRequest]
    reply: Callable[[Task, TokenBytes], Reply]
    stream: StreamFormat
