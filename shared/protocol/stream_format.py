"""What a client's stream holds besides the events of its tokens."""

from abc import ABC, abstractmethod

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.task import Task


class StreamFormat(ABC):
    """These parts need no tokenizer and no token, so the server that the client talks to writes
    them, even if it is the router. `events` is the number of events that the client has had."""

    def opening(self, task: Task) -> bytes:
        """What comes before the first token's events, and before any keep-alive."""
        return b""

    def keep_alive(self, task: Task, events: int) -> bytes:
        """What breaks a long silence. It does not count as an event."""
        return b": keep-alive\n\n"

    @abstractmethod
    def failure(self, error: ApiError, task: Task | None, events: int) -> bytes:
        """What ends a stream that has failed. Another server's stream has no task."""
