"""Decodes tokens that arrive one at a time, or a slice at a time."""

import codecs
from collections.abc import Iterable

from baton.shared.text.tokenizer import Tokenizer

_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


class Detokenizer:
    """Decodes the tokens' bytes as UTF-8. It keeps at most the three bytes of an unfinished
    character, so every token costs the same however many came before it."""

    def __init__(self, tokenizer: Tokenizer, opens_text: bool) -> None:
        """`opens_text` says that no text comes before the first token."""
        self._tokenizer = tokenizer
        self._opens_text = opens_text
        self._unfinished = b""
        self.length = 0  # of the text so far

    def push(self, token: int) -> tuple[str, int]:
        """Returns the text that this token completes, and the place in the whole text of the
        character in which the token begins. Half a character waits for its other half."""
        data = self._bytes(token)
        is_broken_off = self._unfinished and data and data[0] & 0xC0 != 0x80
        text = self.flush() if is_broken_off else ""
        offset = self.length
        return text + self._decode(data), offset

    def extend(self, tokens: Iterable[int]) -> str:
        """Returns the text that these tokens complete."""
        return self._decode(b"".join(map(self._bytes, tokens)))

    def flush(self) -> str:
        """Gives up on an unfinished character, as at the end of an answer."""
        return self._decode(b"", final=True)

    def _bytes(self, token: int) -> bytes:
        data = self._tokenizer.token_bytes(token)
        if self._opens_text and data:
            self._opens_text = False
            return self._tokenizer.opening_bytes(token)
        return data

    def _decode(self, data: bytes, final: bool = False) -> str:
        data = self._unfinished + data
        if self._tokenizer.byte_level:
            text, used = codecs.utf_8_decode(data, "replace", final)
        else:  # SentencePiece replaces each byte of a broken character.
            text, used = codecs.utf_8_decode(data, "surrogateescape", final)
            text = text.translate(_ESCAPED_BYTES)
        self._unfinished = data[used:]
        self.length += len(text)
        return text
