"""What the replies of the Messages and the Responses API have in common. An answer is a list of
blocks: reasoning, text and tool calls. A stream opens, extends and closes each in turn."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from baton.shared.dialects.dialect import Json, Reply, ended_by_model
from baton.shared.dialects.long_json import encode_in_steps
from baton.shared.protocol import handoff
from baton.shared.protocol.events import Event, NewToken, PartKind, PromptComputed
from baton.shared.protocol.pacing import Steps
from baton.shared.protocol.task import Task


def named_event(payload: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), msgspec.json.encode(payload))


@dataclass
class Block:
    index: int
    kind: PartKind  # A call is of the kind "arguments".
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # whether a limit or a stop has ended the answer inside it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """It is for a task with one choice. The abstract methods yield a stream's events."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.blocks: list[Block] = []
        self.computed = PromptComputed(0, 0, (), None)
        self.last: NewToken | None = None  # the token that has ended the answer
        self.input_tokens = len(task.prompts[0].tokens)
        self.output_tokens = self.reasoning_tokens = 0
        self._counted = 0  # the tokens up to the last that had a part. Text may lag behind tokens.

    def begun(self) -> Iterator[Json]:
        """Before the first token's other events."""
        return iter(())

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def result(self) -> Json:
        """The whole reply."""

    def encode(self, payload: Json) -> bytes:
        self.events += 1
        return named_event(payload)

    def repeated_bytes(self) -> int:
        return 0

    def repeats_prompt(self, event: Event) -> bool:
        return False

    def chunk(self, event: Event) -> bytes:
        return b"".join(map(self.encode, self._take(event)))

    def chunk_in_steps(self, event: Event) -> Steps[list[bytes]]:
        yield
        return [self.chunk(event)]

    def closing(self) -> bytes:
        return b"".join(map(self.encode, self.ended()))

    def add(self, event: Event) -> Steps[None]:
        for _ in self._take(event):
            yield

    def body(self) -> Steps[list[bytes]]:
        ticket = self.computed.ticket
        return encode_in_steps(self.result() | ({handoff.FIELD: ticket} if ticket else {}))

    def _take(self, event: Event) -> Iterator[Json]:
        if isinstance(event, PromptComputed):
            self.computed = event
            return
        if not self.output_tokens:
            yield from self.begun()
        self.output_tokens += 1
        blocks = self.blocks
        if event.parts:
            if event.parts[0].kind == "reasoning":
                self.reasoning_tokens += self.output_tokens - self._counted
            self._counted = self.output_tokens
        for kind, text in event.parts:
            if kind == "name":
                yield from self._open(Block(len(blocks), "arguments", name=text))
                continue
            if not blocks or blocks[-1].kind != kind:
                yield from self._open(Block(len(blocks), kind))
            blocks[-1].pieces.append(text)
            yield from self.extended(blocks[-1], text)
        if event.finish_reason:
            self.last = event
            for block in blocks[-1:]:
                by_limit = event.finish_reason == "length"
                in_call = block.kind == "arguments"
                block.is_cut = by_limit or (in_call and not ended_by_model(event, self.task))
                yield from self.closed(block)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)
