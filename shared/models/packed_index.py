"""The header and the index of a packed file, which docs/formats.md describes. Loads no torch."""

import os
import struct
from typing import BinaryIO

import msgspec

VERSION = 2
MAGIC = b"BATONPAK"
HEADER = struct.Struct("<8sQQ")  # magic, version, offset of the index
CHECKSUM_BYTES = 16  # They end the file, and cover all that comes before them.
_MOST_INDEX_BYTES = 64 << 20  # A damaged offset must not make a reader take in the whole file.


class UnusableFileError(Exception):
    """A packed file cannot be used. The message completes a sentence that starts with its name."""


class TensorEntry(msgspec.Struct):
    dtype: str
    shape: list[int]
    offset: int


class PackedIndex(msgspec.Struct):
    name: str  # of the file, which stands for everything that decides its tensors
    source: str  # the folder of the checkpoint that it was packed from
    digest: str  # of that checkpoint
    tensors: dict[str, TensorEntry]


def read_index(file: BinaryIO) -> PackedIndex:
    """Reads the index of a file that has just been opened, without verifying the checksum."""
    try:
        magic, version, offset = HEADER.unpack(file.read(HEADER.size))
        if magic == MAGIC and version != VERSION:
            raise UnusableFileError(f"has version {version}, not {VERSION}")
        length = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES - offset
        if magic == MAGIC and 0 < length <= _MOST_INDEX_BYTES:
            file.seek(offset)
            return msgspec.json.decode(file.read(length), type=PackedIndex)
    except (struct.error, msgspec.DecodeError, UnicodeDecodeError):
        pass
    raise UnusableFileError("is damaged")
