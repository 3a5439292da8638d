"""Allocates KV blocks, counts their references, and keeps the prefix cache."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Hashes `tokens` together with the hash of all tokens before them. It is SHA-256, because a
    collision would serve one user another's cache."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockHashes:
    """The hashes of a growing sequence's full blocks."""

    def __init__(self, tokens: Sequence[int], salt: str) -> None:
        self._tokens = tokens
        self._chain = [hashlib.sha256(salt.encode()).digest()]

    def of(self, index: int, pool: "BlockPool") -> bytes:
        """Returns the hash of block `index`. It also covers the pool's `lookahead` tokens."""
        while (known := len(self._chain) - 1) <= index:
            start = known * pool.block_size
            block = self._tokens[start : start + pool.block_size + pool.lookahead]
            self._chain.append(chain_hash(self._chain[-1], block))
        return self._chain[index + 1]


class BlockPool:
    """One replica's KV blocks, with their reference counts and the prefix cache.

    Memory is touched as late as possible: a freed block is reused before one that was never used.
    Cached blocks are evicted, least recently used first, when there are no other blocks or when
    more than `idle_limit` of them are held by nobody.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        idle_limit: int,
        lookahead: int = 0,
        replica: int = 0,
    ) -> None:
        """`lookahead` is how many following tokens a block's contents depend on. It is 1 with an
        MTP layer, whose cache depends on the token after each position."""
        self.lookahead = lookahead
        self.replica = replica
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_caching = idle_limit > 0
        self._idle_limit = idle_limit
        self._holders: Counter[int] = Counter()
        self._freed: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and held by nobody
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """The number of blocks that nobody holds, cached ones included."""
        return self.num_blocks - len(self._holders)

    @property
    def usage(self) -> float:
        return len(self._holders) / self.num_blocks

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        """Returns how many of a sequence's first `tokens` tokens the prefix cache could supply."""
        return len(self._cached_blocks(hashes, tokens)) * self.block_size

    def _cached_blocks(self, hashes: BlockHashes, tokens: int) -> list[int]:
        hits: list[int] = []
        # The last token is always computed, for its logits, and so needs a block of its own.
        for index in range((tokens - 1) // self.block_size if self.prefix_caching else 0):
            if (block := self._block_of.get(hashes.of(index, self))) is None:
                break
            hits.append(block)
        return hits

    def reserve(
        self, hashes: BlockHashes, tokens: int, spare: int = 0, reusable: int | None = None
    ) -> "BlockTable | None":
        """Returns blocks for `tokens` tokens, or None if fewer than `spare` blocks would be left.
        The first blocks, up to `reusable` tokens, may come from the prefix cache."""
        hits = self._cached_blocks(hashes, tokens if reusable is None else reusable + 1)
        needed = self.blocks_for(tokens) - sum(block in self._holders for block in hits)
        if needed + spare > self.available:
            return None
        table = BlockTable(self, hits)
        table.grow(tokens)
        return table

    def hold(self, block: int) -> None:
        """Adds a reference to a block."""
        self._holders[block] += 1
        self._idle.pop(block, None)

    def take(self) -> int:
        """Allocates a block, and evicts a cached one if it must. One must be available."""
        if self._freed:
            block = self._freed.pop()
        elif self._touched < self.num_blocks and len(self._idle) <= self._idle_limit:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self.hold(block)
        return block

    def drop(self, block: int) -> None:
        """Removes a reference. After the last, a block is freed or stays in the prefix cache."""
        self._holders[block] -= 1
        if self._holders[block] > 0:
            return
        del self._holders[block]
        if block in self._hash_of:
            self._idle[block] = None
        else:
            self._freed.append(block)

    def publish(self, block: int, content: bytes) -> None:
        """Enters a full block in the prefix cache, unless its hash `content` is there already."""
        if content not in self._block_of:
            self._block_of[content], self._hash_of[block] = block, content


class BlockTable:
    """A sequence's blocks in order. The table holds a reference to each until `release`."""

    def __init__(self, pool: BlockPool, filled: Sequence[int]) -> None:
        self.blocks = array("i", filled)
        self.block_size = pool.block_size
        self.replica = pool.replica
        self.cached_tokens = len(filled) * pool.block_size
        self._pool = pool
        self._published = len(filled)
        for block in filled:
            pool.hold(block)

    def grow(self, tokens: int) -> bool:
        """Makes room for `tokens` tokens in all, or changes nothing and returns False."""
        missing = self._pool.blocks_for(tokens) - len(self.blocks)
        if missing > self._pool.available:
            return False
        for _ in range(missing):
            self.blocks.append(self._pool.take())
        return True

    def publish(self, hashes: BlockHashes, computed: int) -> None:
        """Enters the blocks that `computed` tokens have filled in the prefix cache. The token after
        those must be known, because a hash may cover it."""
        while self._pool.prefix_caching and self._published < computed // self.block_size:
            content = hashes.of(self._published, self._pool)
            self._pool.publish(self.blocks[self._published], content)
            self._published += 1

    def share(self, start: int, end: int) -> "BlockTable":
        """Returns a second table, with references of its own to the blocks of these positions."""
        blocks = self.blocks[start // self.block_size : self._pool.blocks_for(end)]
        return BlockTable(self._pool, blocks)

    def release(self) -> None:
        """Drops all blocks, the last first, so that a shared prefix is evicted last. Idempotent."""
        while self.blocks:
            self._pool.drop(self.blocks.pop())
