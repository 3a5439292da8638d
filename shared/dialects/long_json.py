"""Encodes JSON of any size in steps and in pieces, so that no one call takes long."""

from collections.abc import Sequence
from typing import Any

from msgspec.json import encode

from baton.shared.protocol.pacing import Steps

_PIECE_BYTES = 1 << 16
_ONE_STEP = 1 << 15  # items of a list, or characters of a string
_LIST_MARKS = b"[", b",", b"]"


class _Buffer:
    """Bytes, in pieces of about the same size."""

    def __init__(self) -> None:
        self._full: list[bytes] = []
        self._rest = b""

    def write(self, data: bytes) -> None:
        if len(self._rest) + len(data) > _PIECE_BYTES and self._rest:
            self._full.append(self._rest)
            self._rest = b""
        self._rest += data

    def pieces(self) -> list[bytes]:
        return [*self._full, self._rest]


class EncodedList(_Buffer):
    """A list that is encoded as it grows, which keeps it small and out of the garbage collector's
    sight."""

    def extend(self, items: Sequence[Any]) -> None:
        if items:
            self.write((b"," if self._rest else b"") + encode(items)[1:-1])


def encode_in_steps(value: object) -> Steps[list[bytes]]:
    """The pieces of `value` as JSON. It may hold `EncodedList`s, and its keys must be text."""
    buffer = _Buffer()
    yield from _write(value, buffer)
    return buffer.pieces()


def _write(value: object, buffer: _Buffer) -> Steps[None]:
    if isinstance(value, EncodedList):
        for piece in (b"[", *value.pieces(), b"]"):
            buffer.write(piece)
            yield
    elif isinstance(value, dict) and value:
        for place, (name, item) in enumerate(value.items()):
            buffer.write((b"," if place else b"{") + encode(name) + b":")
            yield from _write(item, buffer)
        buffer.write(b"}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for place, item in enumerate(value):
            buffer.write(b"," if place else b"[")
            yield from _write(item, buffer)
        buffer.write(b"]")
    elif isinstance(value, list | str) and len(value) > _ONE_STEP:
        opening, separator, closing = (b'"', b"", b'"') if isinstance(value, str) else _LIST_MARKS
        for start in range(0, len(value), _ONE_STEP):
            inside = encode(value[start : start + _ONE_STEP])[1:-1]
            buffer.write((separator if start else opening) + inside)
            yield
        buffer.write(closing)
    else:
        buffer.write(encode(value))
        yield
