"""The file of packed weights, which all workers on a machine map. docs/formats.md describes it."""

import contextlib
import math
import mmap
import os
import secrets
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
from torch import Tensor

from baton.shared.models.hashing import hash_files, hash_memory
from baton.shared.models.holds import hold
from baton.shared.models.packed_index import (
    CHECKSUM_BYTES,
    HEADER,
    MAGIC,
    VERSION,
    PackedIndex,
    TensorEntry,
    UnusableFileError,
    read_index,
)
from baton.shared.ops.memory import forget_pages, prefer_huge_pages

_ALIGNMENT = 64
_WARNINGS_LOCK = threading.Lock()  # Overlapping `catch_warnings` would leave their filter in place.


@dataclass(frozen=True)
class PackedFile:
    """A mapped file's size, and its tensors by key. The file is held while any of them lives."""

    size: int
    tensors: dict[str, Tensor]


def open_packed(path: Path, writable: bool = False) -> PackedFile:
    """Maps a packed file and verifies every byte, which also spares the first request the page
    faults. A `writable` mapping is copy-on-write, so changes stay in this process.

    Raises `FileNotFoundError` or `UnusableFileError` if the weights have to be packed.
    """
    with path.open("rb") as file:
        hold(file.fileno())
        index = read_index(file)
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        memory = mmap.mmap(file.fileno(), 0, access=access)
    prefer_huge_pages(memory)
    if hash_memory(memoryview(memory)[:-CHECKSUM_BYTES]) != memory[-CHECKSUM_BYTES:]:
        raise UnusableFileError("is damaged")
    if index.name != path.name:
        raise UnusableFileError(f"was written as {index.name}")
    return PackedFile(len(memory), {key: _mapped(memory, e) for key, e in index.tensors.items()})


def _mapped(memory: mmap.mmap, entry: TensorEntry) -> Tensor:
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
        dtype, count = getattr(torch, entry.dtype), math.prod(entry.shape)
        flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=entry.offset)
    return flat.view(entry.shape)


class PackedWriter:
    """Appends tensors to a packed file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.entries: dict[str, TensorEntry] = {}

    def add(self, key: str, pieces: Iterable[Tensor], stack: int | None = None) -> None:
        """Stores the pieces joined along their first dimension, holding one at a time. With
        `stack`, the result is divided into that many equal parts along a new first dimension."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, length = self._file.tell(), 0
        for piece in pieces:
            self._file.write(piece.contiguous().view(torch.uint8).numpy().data)
            length += len(piece)
            dtype, others = str(piece.dtype).removeprefix("torch."), piece.shape[1:]
        leading = [stack, length // stack] if stack else [length]
        self.entries[key] = TensorEntry(dtype, [*leading, *others], offset)


@contextlib.contextmanager
def write_packed(path: Path, source: Path, digest: str) -> Iterator[PackedWriter]:
    """Writes a packed file, which appears whole or not at all."""
    partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    try:
        with partial.open("w+b") as file:
            hold(file.fileno())
            file.write(bytes(HEADER.size))
            writer = PackedWriter(file)
            yield writer
            index_offset = file.tell()
            index = PackedIndex(path.name, str(source), digest, writer.entries)
            file.write(msgspec.json.encode(index))
            file.seek(0)
            file.write(HEADER.pack(MAGIC, VERSION, index_offset))
            file.seek(0, os.SEEK_END)
            file.flush()
            file.write(hash_files([partial]))
            file.flush()
            os.fsync(file.fileno())
            forget_pages(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
