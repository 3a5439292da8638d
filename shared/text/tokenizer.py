"""The tokenizer in a checkpoint's tokenizer.json."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from baton.shared.errors import SetupError


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTES = _byte_alphabet()


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing more specific.
            raise SetupError(f"Cannot read {folder / 'tokenizer.json'}: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self._added = self._inner.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        decoder = self._inner.decoder
        self._byte_level = decoder is not None and decoder.decode(["aĠb"]) == "a b"
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        batch = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._inner.decode_batch([tokens], skip_special_tokens=False)[0])

    def to_json(self) -> str:
        """The tokenizer in the form of a tokenizer.json."""
        return str(self._inner.to_str())

    def ordinary_tokens(self) -> list[int]:
        return sorted(set(self._inner.get_vocab().values()) - self._added.keys())

    @property
    def size(self) -> int:
        return int(max(self._inner.get_vocab().values())) + 1

    def added_tokens(self) -> dict[str, int]:
        return {added.content: token for token, added in self._added.items()}

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._inner.token_to_id(piece)
        return token

    def _token_bytes(self, token: int) -> bytes:
        """Bytes and not text, because a token may be only a part of a character."""
        piece: str = self._inner.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()
