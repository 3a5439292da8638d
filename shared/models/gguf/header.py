"""Parses the header of a GGUF file: its metadata and the places of its tensors.

The `gguf` package's reader makes several arrays for every string, which takes many seconds for a
large vocabulary, and it does not say what is wrong with a damaged file.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.shared.errors import SetupError

_MAGIC = b"GGUF"
_VERSIONS = 2, 3  # They differ only in that version 3 may be big-endian.
# The types of values, with struct's letter for each kind of number.
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_MOST_BYTES = 1 << 30  # of a header. It bounds the memory that a damaged length can claim.
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    dtype: str  # such as Q4_K
    offset: int  # from the start of the file
    size: int  # in bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]

    @classmethod
    def parse(cls, chunks: Iterator[bytes], source: str) -> "Header":
        """Takes no more of a file's `chunks` than it needs. Errors name the file as `source`."""
        try:
            return _parse(_Reader(chunks))
        except _InvalidError as error:
            raise SetupError(f"Cannot read {source}: {error}") from None


def row_bytes(dtype: str, width: int) -> int:
    """Returns the size of `width` values of a type."""
    import gguf

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    return width // values * size


def is_readable(dtype: str) -> bool:
    """Whether the gguf package can turn values of a type into floats."""
    import gguf
    import numpy as np

    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


class _InvalidError(Exception):
    """The message says what is wrong with the file."""


def _damaged(detail: str) -> _InvalidError:
    return _InvalidError(f"its header is damaged: {detail}. Download it again.")


class _Reader:
    """Reads little-endian values from the start of a stream of bytes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._data, self.position = chunks, bytearray(), 0

    def start(self, size: int) -> bytes:
        """Returns the first bytes, or fewer if the stream ends before."""
        self._fill(size)
        return bytes(self._data[:size])

    def _fill(self, end: int) -> bool:
        while len(self._data) < end and (chunk := next(self._chunks, None)) is not None:
            self._data += chunk
        return len(self._data) >= end

    def _need(self, end: int) -> None:
        if end > _MOST_BYTES:
            raise _damaged(f"a length before byte {self.position} is too large")
        if not self._fill(end):
            raise _InvalidError(
                f"it is cut short, after {len(self._data)} bytes of its header. Download it again."
            )

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        start, end = self.position, self.position + count * struct.calcsize(f"<{letter}")
        self._need(end)
        self.position = end
        return struct.unpack_from(f"<{count}{letter}", self._data, start)

    def integer(self, letter: str) -> int:
        return int(self.numbers(letter, 1)[0])

    def strings(self, count: int) -> list[str]:
        """This loop is most of a header's time, so it makes as few calls as it can."""
        data, length, found = self._data, _LENGTH.unpack_from, []
        self._need(self.position + count * _LENGTH.size)
        for _ in range(count):
            start = self.position + 8
            if start > len(data):
                self._need(start)
            end = start + length(data, self.position)[0]
            if end > len(data):
                self._need(end)
            found.append(data[start:end].decode(errors="replace"))
            self.position = end
        return found

    def value(self, key: str) -> Any:
        kind = self.integer("I")
        if kind == _ARRAY:
            return self._values(key, self.integer("I"), self.integer("Q"))
        return self._values(key, kind, 1)[0]

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _NUMBERS:
            raise _damaged(f"{key[:80]!r} has values of the unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))


def _parse(reader: _Reader) -> Header:
    _check_magic(reader.start(64))
    _, version = reader.numbers("I", 2)
    if version not in _VERSIONS:
        if version >> 24 in _VERSIONS:
            raise _InvalidError("it is big-endian. Use a little-endian file.")
        raise _InvalidError(f"it is of GGUF version {version}, and Baton reads versions 2 and 3.")
    tensor_count, key_count = reader.numbers("Q", 2)
    metadata = {}
    for _ in range(key_count):
        (key,) = reader.strings(1)
        if key in metadata:
            raise _damaged(f"it has the key {key[:80]!r} twice")
        metadata[key] = reader.value(key)
    entries = [_entry(reader) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _damaged(f"general.alignment is {alignment!r}, which is no power of two")
    start = -(-reader.position // alignment) * alignment
    return Header(metadata, [_tensor(*entry, start, alignment) for entry in entries])


def _check_magic(start: bytes) -> None:
    if start.startswith(_MAGIC):
        return
    if not start:
        raise _InvalidError("it is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise _InvalidError("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise _InvalidError("it is an HTML page, not the model. Download the file that it shows.")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise _InvalidError("it is in GGML, the format before GGUF. Convert the model again.")
    raise _InvalidError(
        f"it is no GGUF file, since it starts with {start[:4]!r} and not {_MAGIC!r}. "
        "For a model in another format, name its folder."
    )


def _entry(reader: _Reader) -> tuple[str, tuple[int, ...], int, int]:
    """Reads a tensor's name, shape, type and offset."""
    (name,) = reader.strings(1)
    if not 1 <= (dimensions := reader.integer("I")) <= _MOST_DIMENSIONS:
        raise _damaged(f"the tensor {name[:80]!r} has {dimensions} dimensions")
    return name, reader.numbers("Q", dimensions)[::-1], reader.integer("I"), reader.integer("Q")


def _tensor(
    name: str, shape: tuple[int, ...], kind: int, offset: int, start: int, alignment: int
) -> TensorInfo:
    import gguf

    try:
        dtype = gguf.GGMLQuantizationType(kind)
        block, size = gguf.GGML_QUANT_SIZES[dtype]
    except (ValueError, KeyError):
        raise _InvalidError(
            f"the tensor {name} has the unknown type {kind}. The file may be for a fork of "
            "llama.cpp, or need a newer gguf package. Use another variant, such as Q4_K_M."
        ) from None
    if 0 in shape or shape[-1] % block:
        raise _damaged(f"the {dtype.name} tensor {name} cannot have the shape {list(shape)}")
    if offset % alignment:
        raise _damaged(f"the tensor {name} is not aligned")
    return TensorInfo(name, shape, dtype.name, start + offset, math.prod(shape) // block * size)
