"""Hashes gigabytes on several threads, none of which holds the GIL while it reads or hashes.

The result is the XXH3-128 of the XXH3-128 digests of consecutive chunks, so it does not depend on
the number of threads.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import xxhash

from baton.shared.machine import usable_cores

CHUNK_BYTES = 64 << 20
_READ_BYTES = 1 << 20  # A read of this size stays in the processor's cache until it is hashed.

T = TypeVar("T")


def hash_memory(memory: memoryview) -> bytes:
    """Hashes a buffer. If it is a mapped file, this also faults in all its pages."""

    def hash_chunk(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        digest.update(memory[start : start + CHUNK_BYTES])
        return digest.digest()

    return _combined(hash_chunk, range(0, len(memory), CHUNK_BYTES))


def hash_files(paths: Sequence[Path]) -> bytes:
    """Hashes the files' contents in order. Each file starts a new chunk."""

    def hash_chunk(chunk: tuple[Path, int]) -> bytes:
        (path, start), digest = chunk, xxhash.xxh3_128()
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(CHUNK_BYTES // _READ_BYTES):
                digest.update(file.read(_READ_BYTES))
        return digest.digest()

    chunks = [(path, at) for path in paths for at in range(0, path.stat().st_size, CHUNK_BYTES)]
    return _combined(hash_chunk, chunks)


def short_hash(*values: object) -> str:
    """Returns 16 hexadecimal digits that stand for the values in a file's name."""
    return xxhash.xxh3_64_hexdigest(repr(values).encode())


def _combined(hash_chunk: Callable[[T], bytes], chunks: Iterable[T]) -> bytes:
    with ThreadPoolExecutor(usable_cores(), "hashing") as pool:
        return xxhash.xxh3_128_digest(b"".join(pool.map(hash_chunk, chunks)))
