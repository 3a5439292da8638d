"""The file of packed weights, which all workers on a machine map. docs/formats.md describes it."""

import contextlib
import math
import mmap
import os
import struct
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from baton.shared.ops.memory import forget_pages, read_in

VERSION = 1
_MAGIC = b"BATONPAK"
_HEADER = struct.Struct("<8sQQ")  # magic, version, offset of the index
_ALIGNMENT = 64
_WARNINGS_LOCK = threading.Lock()  # Overlapping `catch_warnings` would leave their filter in place.


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    offset: int


class _Index(msgspec.Struct):
    stamp: str
    digest: str
    tensors: dict[str, _Entry]


@dataclass(frozen=True)
class PackedFile:
    """A mapped file's tensors by key, with its size and the digest of its checkpoint."""

    digest: str
    size: int
    tensors: dict[str, Tensor]


def open_packed(path: Path, stamp: str, writable: bool = False) -> PackedFile | None:
    """Maps a packed file. Returns None if it is missing, damaged, or has another `stamp`. A
    `writable` mapping is copy-on-write, so changes stay in this process."""
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(
                file.fileno(), 0, access=mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
            )
        magic, version, index_offset = _HEADER.unpack_from(memory)
        if (magic, version) != (_MAGIC, VERSION):
            return None
        index = msgspec.json.decode(memory[index_offset:], type=_Index)
        if index.stamp != stamp:
            return None
        read_in(memory)
        tensors = {key: _mapped(memory, entry) for key, entry in index.tensors.items()}
    except (FileNotFoundError, ValueError, struct.error, msgspec.DecodeError):
        return None
    return PackedFile(index.digest, len(memory), tensors)


def _mapped(memory: mmap.mmap, entry: _Entry) -> Tensor:
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
        dtype, count = getattr(torch, entry.dtype), math.prod(entry.shape)
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=entry.offset)
    return flat.view(entry.shape)


class PackedWriter:
    """Appends tensors to a packed file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.entries: dict[str, _Entry] = {}

    def add(self, key: str, pieces: Iterable[Tensor]) -> None:
        """Stores the pieces joined along their first dimension, holding one at a time."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, length = self._file.tell(), 0
        for piece in pieces:
            self._file.write(piece.contiguous().view(torch.uint8).numpy().data)
            length += len(piece)
            dtype = str(piece.dtype).removeprefix("torch.")
            self.entries[key] = _Entry(dtype, [length, *piece.shape[1:]], offset)


@contextlib.contextmanager
def write_packed(path: Path, stamp: str, digest: str) -> Iterator[PackedWriter]:
    """Writes a packed file, which appears whole or not at all. The caller must hold its lock."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(bytes(_HEADER.size))
            writer = PackedWriter(file)
            yield writer
            index_offset = file.tell()
            file.write(msgspec.json.encode(_Index(stamp, digest, writer.entries)))
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, VERSION, index_offset))
            file.flush()
            os.fsync(file.fileno())
            forget_pages(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
