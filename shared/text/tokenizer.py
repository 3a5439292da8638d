"""A checkpoint's tokenizer: from text to tokens, and from a token to its bytes."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from baton.shared.text import pretrained

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTES = _byte_alphabet()


class Frame(NamedTuple):
    """The special tokens that the tokenizer puts around a text, such as BOS."""

    before: Sequence[int] = ()
    after: Sequence[int] = ()


class Tokenizer:
    """A tokenizer that any thread may use. It calls the Rust tokenizer directly, because the class
    that transformers wraps around it changes settings on each call and builds unneeded results."""

    def __init__(self, folder: Path) -> None:
        self.pretrained = pretrained.load(folder)
        self._inner = self.pretrained.backend_tokenizer
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        self.end_token: int | None = self.pretrained.eos_token_id
        self.frame = self._frame()
        self.byte_level = self._spelled("Ġb") == " b"
        self._has_byte_tokens = self._spelled("<0x41>") == "A"
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        batch = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[int]]:
        """The tokens without their frame, and the character at which each of them begins."""
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=False)
        spans = encoding.offsets
        # Some tokenizers leave a token's leading space out of its span.
        ends = (0, *(end for _, end in spans))
        return encoding.ids, [min(start, end) for (start, _), end in zip(spans, ends, strict=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode_batch([tokens], skip_special_tokens=False)[0])

    def to_json(self) -> str:
        """The tokenizer in the form of a tokenizer.json."""
        return str(self._inner.to_str())

    def ordinary_tokens(self) -> list[int]:
        return sorted(set(self._inner.get_vocab().values()) - self._added.keys())

    @functools.cached_property
    def size(self) -> int:
        return int(max(self._inner.get_vocab().values())) + 1

    def added_tokens(self) -> dict[str, int]:
        return {added.content: token for token, added in self._added.items()}

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._inner.token_to_id(piece)
        return token

    def opening_bytes(self, token: int) -> bytes:
        """The bytes of a text's first token. SentencePiece drops a space there."""
        data = self.token_bytes(token)
        if self.byte_level or not data.startswith(b" "):
            return data
        return self.decode([token]).encode()

    def _token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes, which may be only a part of a character."""
        piece: str | None = self._inner.id_to_token(token)
        if piece is None:  # Models often have more ids than their tokenizers.
            return b""
        if self.byte_level:
            is_spelled = token not in self._added and set(piece) <= _BYTES.keys()
            return bytes(map(_BYTES.__getitem__, piece)) if is_spelled else piece.encode()
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self._spelled(piece).encode()

    def _spelled(self, piece: str) -> str:
        """The text that a piece of the vocabulary stands for in the middle of a text."""
        decoder = self._inner.decoder
        return f" {piece}" if decoder is None else str(decoder.decode(["a", piece])[1:])

    def _frame(self) -> Frame:
        encoding = self._inner.encode("a")
        own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (
            Frame(encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :])
            if own
            else Frame(encoding.ids)
        )
