"""How a sequence's memory is cut into the entries of the prefix cache on disk.

An entry depends on neither the block size nor the layout. A chunk has the KV cache of a fixed run
of tokens. A model with state also needs a resume entry, which has the state at some position, and
the KV cache from the last chunk up to there.
"""

import hashlib
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from baton.shared.kv.entry_folder import EntryFolder
from baton.shared.kv.pool import BlockPool, Salt, checkpoint_of

CHUNK_TOKENS = 64


class Entry(NamedTuple):
    key: bytes
    used_ns: int
    tokens: range
    state: range = range(0)  # rows


class Found(NamedTuple):
    """What the disk has of a prompt."""

    chunked: int  # tokens
    resume: int  # the last position from which a sequence could go on


class Entries:
    """The entries of one growing sequence. Each key covers `fingerprint`, the salt, and every token
    that the entry depends on."""

    def __init__(
        self, tokens: Sequence[int], salt: Salt, fingerprint: bytes, pool: BlockPool
    ) -> None:
        self.chunk_tokens = math.lcm(CHUNK_TOKENS, pool.state_grid or 1)
        self._tokens = tokens
        self._pool = pool
        self._chain = [hashlib.sha256(fingerprint + salt.hash()).digest()]
        self._now = time.time_ns()

    def chunks(self, start: int, end: int) -> list[Entry]:
        """Returns the whole chunks from the one that has `start`, up to `end`."""
        size = self.chunk_tokens
        return [self._chunk(index) for index in range(start // size, end // size)]

    def resume(self, position: int) -> Entry:
        index, tail = divmod(position, self.chunk_tokens)
        tokens = range(position - tail, position)
        key = self._hash(b"resume" + self._before(index), tokens)
        return Entry(key, self._now - position, tokens, self._pool.state_rows(position))

    def find(self, folder: EntryFolder, prompt_length: int) -> Found:
        """Looks the prompt up, which counts as a use. The last token is always left to compute."""
        size, grid, chunked = self.chunk_tokens, self._pool.state_grid, 0
        while chunked + size < prompt_length and folder.touch(*self._chunk(chunked // size)[:2]):
            chunked += size
        if not grid:
            return Found(chunked, chunked)
        places = range(min(checkpoint_of(prompt_length, grid), chunked + size - grid), 0, -grid)
        return Found(chunked, next((at for at in places if folder.touch(*self.resume(at)[:2])), 0))

    def _chunk(self, index: int) -> Entry:
        """A later chunk is useless without those before it, so it counts as a little older."""
        start = index * self.chunk_tokens
        return Entry(
            self._before(index + 1), self._now - start, range(start, start + self.chunk_tokens)
        )

    def _before(self, index: int) -> bytes:
        while (known := len(self._chain) - 1) < index:
            start = known * self.chunk_tokens
            self._chain.append(self._hash(self._chain[-1], range(start, start + self.chunk_tokens)))
        return self._chain[index]

    def _hash(self, before: bytes, positions: range) -> bytes:
        own = self._tokens[positions.start : positions.stop + self._pool.lookahead]
        return hashlib.sha256(before + np.asarray(own, "<i4").tobytes()).digest()
