"""Anthropic's Messages API: its replies."""

from collections.abc import Iterator

import msgspec

from baton.shared.dialects.block_reply import Block, BlockReply, named_event
from baton.shared.dialects.dialect import Json, TokenBytes
from baton.shared.protocol.body import convert, embedded_object
from baton.shared.protocol.errors import MESSAGES_ROUTE, ApiError
from baton.shared.protocol.stream_format import StreamFormat
from baton.shared.protocol.task import Task

# For each kind of block, the type of its deltas and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


class MessagesStream(StreamFormat):
    def keep_alive(self, task: Task, events: int) -> bytes:
        return named_event({"type": "ping"})

    def failure(self, error: ApiError, task: Task | None, events: int) -> bytes:
        return named_event(error.body(MESSAGES_ROUTE))


class _Options(msgspec.Struct, frozen=True):
    max_tokens: int = 0  # the request's own. The task's is less if the context has no room.


class MessagesReply(BlockReply):
    def __init__(self, task: Task, token_bytes: TokenBytes) -> None:
        super().__init__(task)
        self._options = convert(task.reply_options, _Options)

    def begun(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.result()}

    def opened(self, block: Block) -> Iterator[Json]:
        empty = self._content(block, signature="")
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def extended(self, block: Block, text: str) -> Iterator[Json]:
        yield _delta(block, *_DELTAS[block.kind], text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", self.task.id)
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        """Clients send back only reasoning that has a signature. Baton never checks one."""
        return {
            "id": f"msg_{self.task.id}",
            "type": "message",
            "role": "assistant",
            "model": self.task.model,
            "content": [self._content(block, self.task.id) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
            "system_fingerprint": self.task.fingerprint,
        }

    def _content(self, block: Block, signature: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        call = {"id": f"toolu_{self.task.id[:16]}_{block.index}", "name": block.name}
        return {"type": "tool_use", **call, "input": embedded_object(block.text) or {}}

    def _ending(self) -> Json:
        last, reason, sequence = self.last, None, None
        if last and last.finish_reason == "length":
            is_clamped = self.task.sampling.max_tokens < self._options.max_tokens
            reason = "model_context_window_exceeded" if is_clamped else "max_tokens"
        elif last and isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        elif last:
            called = any(each.kind == "arguments" and not each.is_cut for each in self.blocks[-1:])
            reason = "tool_use" if called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves out the cached ones."""
        cached = self.computed.cached_tokens
        return {
            "input_tokens": self.input_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def _delta(block: Block, kind: str, name: str, text: str) -> Json:
    delta = {"type": kind, name: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
