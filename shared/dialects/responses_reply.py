"""OpenAI's Responses API: its replies."""

from collections.abc import Iterator

import msgspec

from baton.shared.dialects.block_reply import Block, BlockReply, named_event
from baton.shared.dialects.dialect import Json, TokenBytes
from baton.shared.dialects.responses_tools import Callee
from baton.shared.protocol.body import convert, embedded_object
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.stream_format import StreamFormat
from baton.shared.protocol.task import Task

_OPENING = "response.created", "response.in_progress"
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "arguments": "fc"}
# For each kind of block, what the types of its own events begin with.
_TOPICS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "arguments": "function_call_arguments",
}


class Options(msgspec.Struct, frozen=True):
    """What this dialect keeps in `Task.reply_options`."""

    repeated: dict[str, str] = {}  # fields of the request, each as JSON
    callees: dict[str, Callee] = {}


def _response(task: Task, status: str = "in_progress") -> Json:
    """A response without output."""
    repeated = convert(task.reply_options, Options).repeated
    return {
        "id": f"resp_{task.id}",
        "object": "response",
        "created_at": task.created,
        "model": task.model,
        "status": status,
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
        **{name: msgspec.Raw(text) for name, text in repeated.items()},
        "temperature": task.sampling.temperature,
        "top_p": task.sampling.top_p,
        "store": False,
        "truncation": "disabled",
        "system_fingerprint": task.fingerprint,
    }


def _event(kind: str, number: int, **fields: object) -> bytes:
    return named_event({"type": kind, **fields, "sequence_number": number})


class ResponsesStream(StreamFormat):
    def opening(self, task: Task) -> bytes:
        response = _response(task)
        return b"".join(_event(kind, at, response=response) for at, kind in enumerate(_OPENING))

    def keep_alive(self, task: Task, events: int) -> bytes:
        """Codex does not count a comment as activity, and strict clients reject unknown events. The
        event repeats the last sequence number, so that later numbers do not depend on timing."""
        return _event("response.in_progress", events - 1, response=_response(task))

    def failure(self, error: ApiError, task: Task | None, events: int) -> bytes:
        """OpenAI's SDK raises the first event's `error`, and Codex reads only the second event."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": str(error), "param": error.param}
        failed = _event("error", events, **cause, **error.body())
        if task is None:
            return failed
        response = _response(task, "failed") | {"error": cause}
        return failed + _event("response.failed", events + 1, response=response)


class ResponsesReply(BlockReply):
    def __init__(self, task: Task, token_bytes: TokenBytes) -> None:
        super().__init__(task)
        self.events = len(_OPENING)
        self._options = convert(task.reply_options, Options)

    def encode(self, payload: Json) -> bytes:
        return super().encode(payload | {"sequence_number": self.events})

    def repeated_bytes(self) -> int:
        return sum(map(len, self._options.repeated.values()))

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty = item | {"content": []} if "content" in item else item
        yield {"type": "response.output_item.added", "output_index": block.index, "item": empty}
        for part in item.get("content", ()):
            yield self._about(block, "content_part.added", part=part)

    def extended(self, block: Block, text: str) -> Iterator[Json]:
        if not self._callee(block).is_custom:  # Its input is known once its arguments are whole.
            yield self._about(block, f"{_TOPICS[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        item, done = self._item(block), f"{_TOPICS[block.kind]}.done"
        if self._callee(block).is_custom:
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "arguments":
            yield self._about(block, done, name=item["name"], arguments=item["arguments"])
        else:
            yield self._about(block, done, text=block.text)
            yield self._about(block, "content_part.done", part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self) -> Iterator[Json]:
        response = self.result()
        yield {"type": f"response.{response['status']}", "response": response}

    def result(self) -> Json:
        is_cut = self.last is not None and self.last.finish_reason == "length"
        cached = {"cached_tokens": self.computed.cached_tokens, "cache_write_tokens": 0}
        return _response(self.task, "incomplete" if is_cut else "completed") | {
            "output": list(map(self._item, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": cached,
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
        }

    def _callee(self, block: Block) -> Callee:
        return self._options.callees.get(block.name) or Callee(block.name)

    def _id(self, block: Block) -> str:
        prefix = "ctc" if self._callee(block).is_custom else _ID_PREFIXES[block.kind]
        return f"{prefix}_{self.task.id}_{block.index}"

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        """An event inside an item."""
        event = {"type": f"response.{kind}", "item_id": self._id(block)}
        place = {} if block.kind == "arguments" else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return {**event, "output_index": block.index, **place, **fields}

    def _item(self, block: Block) -> Json:
        text = block.text
        item = {"id": self._id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": text}
            return {"type": "reasoning", **item, "summary": [], "content": [thought]}
        if block.kind == "content":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        callee = self._callee(block)
        item |= {"call_id": f"call_{self.task.id[:16]}_{block.index}", "name": callee.name}
        item |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.is_custom:
            given = (embedded_object(text) or {}).get("input", "")
            return {"type": "custom_tool_call", **item, "input": given}
        return {"type": "function_call", **item, "arguments": text}
