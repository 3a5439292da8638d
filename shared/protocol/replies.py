"""OpenAI's replies, whole and streamed, from committed tokens."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.shared.protocol.sampling import Output

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


def event(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def usage(prompt: int, completion: int, cached: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


@dataclass(frozen=True)
class _Scored:
    piece: bytes
    logprob: float

    @property
    def text(self) -> str:
        try:
            return self.piece.decode()
        except UnicodeDecodeError:  # OpenAI's spelling of a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece)


class Reply(ABC):
    """Formats one request's outputs."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        name: str,
        created: int,
        model: str,
        token_bytes: Callable[[int], bytes],
        prompt_ids: Sequence[int] | None,
    ) -> None:
        """With `prompt_ids`, choices carry their token ids."""
        self._head = {"id": f"{self.id_prefix}-{name}", "created": created, "model": model}
        self._token_bytes = token_bytes
        self._prompt_ids = prompt_ids
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()  # in characters, for each sample

    def whole(self, samples: Sequence[Sequence[Output]]) -> Json:
        choices = [self._choice(outputs, streamed=False) for outputs in samples]
        return self._head | {"object": self.whole_object, "choices": choices}

    def chunk(self, *outputs: Output) -> Json:
        choices = [self._choice([output], streamed=True) for output in outputs]
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _choice(self, outputs: Sequence[Output], streamed: bool) -> Json:
        last = outputs[-1]
        first = last.index not in self._begun
        self._begun.add(last.index)
        offsets = [self._advance(output) for output in outputs]
        choice = {
            "index": last.index,
            **self._content("".join(output.text for output in outputs), streamed, first),
            "logprobs": self._logprobs(outputs, offsets) if last.sampled.logprobs else None,
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
        }
        if self._prompt_ids is not None:
            choice["token_ids"] = [output.sampled.token for output in outputs]
            if first:
                choice["prompt_token_ids"] = self._prompt_ids
        return choice

    def _advance(self, output: Output) -> int:
        """The token's offset in its text."""
        offset, piece = self._offsets[output.index], self._token_bytes(output.sampled.token)
        self._offsets[output.index] += sum(byte & 0xC0 != 0x80 for byte in piece)
        return offset

    def _scored(self, output: Output) -> list[_Scored]:
        # JSON has no -inf or NaN. OpenAI sends -9999 in their place.
        return [
            _Scored(self._token_bytes(token), logprob if logprob > -9999 else -9999.0)
            for token, logprob in output.sampled.logprobs or ()
        ]

    @abstractmethod
    def _content(self, text: str, streamed: bool, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, outputs: Sequence[Output], offsets: list[int]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, outputs: Sequence[Output], offsets: list[int]) -> Json:
        rows = [self._scored(output) for output in outputs]
        return {
            "tokens": [row[0].text for row in rows],
            "token_logprobs": [row[0].logprob for row in rows],
            "top_logprobs": [{token.text: token.logprob for token in row} for row in rows],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str, streamed: bool, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, outputs: Sequence[Output], offsets: list[int]) -> Json:
        def entry(token: _Scored) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.piece)}

        rows = [list(map(entry, self._scored(output))) for output in outputs]
        return {"content": [chosen | {"top_logprobs": top} for chosen, *top in rows]}
