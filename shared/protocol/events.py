"""What generating a task yields. Each front door renders these events in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import TokenLogprobs

PartKind = Literal["reasoning", "content", "name", "arguments"]
FinishReason = Literal["stop", "length"]


class Part(NamedTuple):
    """A piece of an answer's text, sorted by the parser. A tool's name comes in one piece and
    begins a call. The arguments that follow it are pieces of one JSON object."""

    kind: PartKind
    text: str


@dataclass(frozen=True, slots=True)
class PromptComputed:
    """A prompt has been computed. This comes before the first new token of any of its samples."""

    prompt: int  # its number in the task
    cached_tokens: int
    logprobs: Sequence[TokenLogprobs]  # of its tokens from the second on, if the task wants them
    ticket: Ticket | None  # if its KV cache is now held for another worker


@dataclass(slots=True)
class NewToken:
    """One token of one choice."""

    choice: int
    token: int
    logprobs: TokenLogprobs | None
    text: str  # It is empty while half a character, or what may be a stop string, is held back.
    parts: Sequence[Part]  # the text as parsed, which may lag behind `text`
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the request's own stop token or stop string
    replayed: bool = False  # True if the client has had it already, before a failover
    offset: int = 0  # where the token begins in the choice's text, unless a stop string cuts it off
    experts: bytes | None = None  # with a choice's last token, if wanted: a NumPy file of them all


Event = PromptComputed | NewToken
