"""Allocates KV blocks, counts their references, and keeps the prefix cache."""

import hashlib
import heapq
import itertools
import math
import sys
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from baton.shared.ops.batch import StateSegment, WindowBlocks

# State is saved and handed off at multiples of STATE_GRID. These two are part of the KV wire.
STATE_GRID, _TAIL = 16, 8


def checkpoint_of(prompt_length: int, grid: int = STATE_GRID) -> int:
    """Returns a position a little before a prompt's end. The next turn of a conversation can go on
    from there, even if the template rewrites the prompt's ending."""
    return max(0, prompt_length - 1 - _TAIL) // grid * grid


class BlockHashes:
    """The hashes of a growing sequence's full blocks. Each also covers all tokens before its block.
    They are SHA-256, because a collision would serve one user another's cache."""

    def __init__(self, tokens: Sequence[int], salt: "str | Salt") -> None:
        self._tokens = tokens
        self._chain = [(Salt(salt) if isinstance(salt, str) else salt).hash()]

    def of(self, index: int, pool: "BlockPool") -> bytes:
        """Returns the hash of block `index`. It also covers the pool's `lookahead` tokens."""
        while (known := len(self._chain) - 1) <= index:
            start = known * pool.block_size
            block = array("i", self._tokens[start : start + pool.block_size + pool.lookahead])
            self._chain.append(hashlib.sha256(self._chain[-1] + block.tobytes()).digest())
        return self._chain[index + 1]

    def continued(self, tokens: Sequence[int]) -> "BlockHashes":
        """Returns the hashes of `tokens`, which begin with these tokens. None is computed again."""
        hashes = BlockHashes(tokens, "")
        hashes._chain = self._chain[:]
        return hashes


class Salt:
    """A request's `cache_salt`. It is read once, however many prompts it is hashed with."""

    def __init__(self, text: str) -> None:
        self._state = hashlib.sha256(text.encode())

    def hash(self, data: bytes = b"") -> bytes:
        """Returns the hash of the salt followed by `data`."""
        state = self._state.copy()
        state.update(data)
        return state.digest()


class Trim(NamedTuple):
    """What every rank of a replica must do to give memory back, before the next step."""

    moves: list[tuple[int, int]]  # First, the contents of each block are copied to the other.
    emptied: list[tuple[int, int]]  # Then the blocks from each start up to its end lose theirs.
    of_states: bool = False  # whether the blocks are those of the pool's `states`


class BlockPool:
    """One replica's KV blocks, with their reference counts and the prefix cache.

    A block takes memory from its first use. The lowest free block is always used next, so that the
    memory in use is one stretch, whose end `trim` can give back. Cached blocks are evicted, least
    recently used first, when there are no other blocks or when more than `idle_limit` of them are
    held by nobody.
    """

    state_grid = 0  # With state, a sequence goes on from a multiple of this.

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        idle_limit: int,
        lookahead: int = 0,
        replica: int = 0,
        states: "BlockPool | None" = None,
    ) -> None:
        """`lookahead` is how many following tokens a block's contents depend on. It is 1 with an
        MTP layer, whose cache depends on the token after each position. `states` is the pool of
        the memory that does not grow with the context, if the model has any."""
        self.states = states
        self.lookahead = lookahead
        self.replica = replica
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.idle_limit = idle_limit
        self.prefix_caching = idle_limit > 0
        self.extent = 0  # From this block on, only those that are held take memory.
        self._holders: dict[int, int] = {}
        self._freed: list[int] = []  # a heap
        self._touched = 0
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # cached, and held by nobody
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._peak = 0

    @property
    def available(self) -> int:
        """The number of blocks that nobody holds, cached ones included."""
        return self.num_blocks - len(self._holders)

    @property
    def usage(self) -> float:
        return max(len(self._holders) / self.num_blocks, self.states.usage if self.states else 0)

    @property
    def occupied(self) -> int:
        """The number of blocks that are held or cached."""
        return self._touched - len(self._freed)

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def state_rows(self, position: int) -> range:
        """Returns the rows of state that a sequence needs to go on from a multiple of the grid."""
        return range(0)

    def cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        """Returns how many of a sequence's first `tokens` tokens the prefix cache could supply."""
        return len(self._cached_blocks(hashes, tokens)) * self.block_size

    def nearly_cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        """Returns `cached_tokens`, and perhaps a few more tokens that are quick to restore. This
        number decides whether a prompt is worth a hand-off."""
        return self.cached_tokens(hashes, tokens)

    def _cached_blocks(self, hashes: BlockHashes, tokens: int, first: int = 0) -> list[int]:
        hits: list[int] = []
        # The last token is always computed, for its logits, and so needs a block of its own.
        for index in range(first, (tokens - 1) // self.block_size if self.prefix_caching else 0):
            if (block := self._block_of.get(hashes.of(index, self))) is None:
                break
            hits.append(block)
        return hits

    def reserve(
        self,
        hashes: BlockHashes,
        tokens: int,
        spare: int = 0,
        reusable: int | None = None,
        prefix: "SharedPrefix | None" = None,
        prompt_length: int | None = None,
    ) -> "BlockTable | None":
        """Returns blocks for `tokens` tokens, or None if fewer than `spare` blocks would be left.
        The first blocks are those of `prefix`. The next, up to `reusable` tokens, may come from the
        prefix cache. `prompt_length` says how many of the tokens are the prompt, if not all."""
        shared = prefix.full_blocks if prefix else 0
        hits = self._cached_blocks(hashes, tokens if reusable is None else reusable + 1, shared)
        needed = self.blocks_for(tokens) - shared - sum(block in self._holders for block in hits)
        if needed + spare > self.available:
            return None
        table = self.new_table(hits, prefix)
        table.grow(tokens)
        return table

    def new_table(
        self, filled: Sequence[int], prefix: "SharedPrefix | None" = None
    ) -> "BlockTable":
        return BlockTable(self, filled, prefix)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def hold(self, block: int) -> None:
        """Adds a reference to a block."""
        self._holders[block] = holders = self._holders.get(block, 0) + 1
        if holders == 1 and block in self._hash_of:
            del self._idle[self._hash_of[block]]

    def take(self) -> int:
        """Allocates a block, and evicts a cached one if it must. One must be available."""
        if not self._freed and self._touched == self.num_blocks:
            self._evict()
        if self._freed:
            block = heapq.heappop(self._freed)
        else:
            block, self._touched = self._touched, self._touched + 1
        self._holders[block] = 1
        self._peak = max(self._peak, self.occupied)
        return block

    def drop(self, block: int, expendable: bool = False) -> None:
        """Removes a reference. After the last, a block is freed or stays in the prefix cache. An
        `expendable` one is the next to be evicted."""
        if holders := self._holders.pop(block) - 1:
            self._holders[block] = holders
            return
        self.extent = max(self.extent, block + 1)
        if block not in self._hash_of:
            return heapq.heappush(self._freed, block)
        self._idle[self._hash_of[block]] = None
        self._idle.move_to_end(self._hash_of[block], last=not expendable)
        if len(self._idle) > self.idle_limit:
            self._evict()

    def publish(self, block: int, content: bytes) -> None:
        """Enters a full block in the prefix cache, unless another with its hash `content` is in
        use. It replaces an idle one, which would be evicted before the blocks that follow it."""
        self.forget(content)
        if content not in self._block_of:
            self._block_of[content], self._hash_of[block] = block, content

    def find(self, content: bytes) -> int | None:
        """Returns the cached block with this hash."""
        return self._block_of.get(content)

    def forget(self, content: bytes) -> None:
        """Takes a block out of the prefix cache, unless somebody holds it."""
        if content in self._idle:
            self._idle.move_to_end(content, last=False)
            self._evict()

    def clear(self) -> None:
        """Empties the prefix cache. Blocks that are held stay with their holders."""
        while self._idle:
            self._evict()
        self._block_of.clear()
        self._hash_of.clear()
        if self.states:
            self.states.clear()

    def recent_peak(self) -> int:
        """Returns the most blocks that have been occupied since the last call."""
        peak, self._peak = self._peak, self.occupied
        return peak

    def trim(self, keep: int, most: int) -> Trim:
        """Lowers `extent` by up to `most` blocks, but not below `keep` or `occupied`. Cached blocks
        in that stretch move to free ones below it."""
        end = self.extent
        self.extent = min(end, max(keep, self.occupied, end - most))
        trim = Trim([], [])
        for held, run in itertools.groupby(range(self.extent, end), self._holders.__contains__):
            if not held:
                blocks = list(run)
                trim.moves.extend((b, self._move_down(b)) for b in blocks if b in self._hash_of)
                trim.emptied.append((blocks[0], blocks[-1] + 1))
        return trim

    def _move_down(self, block: int) -> int:
        lowest, content = heapq.heapreplace(self._freed, block), self._hash_of.pop(block)
        self._block_of[content], self._hash_of[lowest] = lowest, content
        return lowest

    def _evict(self) -> None:
        block = self._block_of.pop(self._idle.popitem(last=False)[0])
        del self._hash_of[block]
        heapq.heappush(self._freed, block)


class BlockTable:
    """A sequence's blocks in order. The table holds a reference to each until `release`."""

    def __init__(
        self, pool: BlockPool, filled: Sequence[int], prefix: "SharedPrefix | None" = None
    ) -> None:
        """The table begins with the full blocks of `prefix`, and `filled` follows them."""
        self.blocks = prefix.blocks[: prefix.full_blocks] if prefix else array("i")
        self.block_size = pool.block_size
        self.replica = pool.replica
        self._pool = pool
        self._prefix = prefix
        self._shared = len(self.blocks)
        self.blocks.extend(filled)
        self.cached_tokens = len(self.blocks) * pool.block_size
        self._published = len(self.blocks)
        if prefix:
            prefix.hold()
        for block in filled:
            pool.hold(block)

    @property
    def own_blocks(self) -> int:
        """The number of its blocks that are not those of a `SharedPrefix`."""
        return len(self.blocks) - self._shared

    @property
    def shares_prompt(self) -> bool:
        """Whether the prompt's other samples could begin from a `SharedPrefix` of it."""
        return True

    @property
    def most_drafts(self) -> int:
        """How many draft tokens a step could take back. Their slots are simply written again."""
        return sys.maxsize

    def resume_point(self, end: int) -> int:
        """Returns the last position up to `end` from which another table could go on, once this one
        has been computed that far."""
        return end

    def state_segments(self, start: int, count: int, drafts: int) -> list[StateSegment]:
        """Prepares a step over `count` tokens and then some drafts, for recurrent layers."""
        return []

    def fit(self, start: int, count: int) -> int:
        """Makes room for a step over `count` tokens. Returns how many it has room for."""
        return count

    def window_blocks(self) -> WindowBlocks | None:
        """Prepares a step, for windowed layers."""
        return None

    def expect_state(self, start: int, end: int) -> range:
        """Makes room for the rows of state that a source of these positions must bring, and
        returns them."""
        return range(0)

    def held_state(self, computed: int) -> range:
        """Returns the rows of state that it can hand off."""
        return range(0)

    def state_at(self, position: int, computed: int) -> "BlockTable | None":
        """Returns a table that holds the `state_rows` at a position, if this one has them."""
        return None

    def state_slots(self, start: int, end: int) -> list[int]:
        """Returns the places of those rows in the second store."""
        return []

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
        """Returns a second table, with references of its own to the blocks of these positions, and
        to any state."""
        return self.share_blocks(start, end)

    def share_blocks(self, start: int, end: int) -> "BlockTable":
        blocks = self.blocks[start // self.block_size : self._pool.blocks_for(end)]
        return self._pool.new_table(blocks)

    def release(self) -> None:
        """Drops all blocks, the last first, so that a shared prefix is evicted last. Idempotent."""
        for block in reversed(self.blocks[self._shared :]):
            self._pool.drop(block)
        if self._prefix:
            self._prefix.release()
        del self.blocks[:]
        self._prefix, self._shared = None, 0


class SharedPrefix:
    """The KV cache of a table's first tokens, with which other tables can begin. A table holds it
    with one reference, so joining and leaving take the same time for any length."""

    def __init__(self, table: BlockTable, tokens: int) -> None:
        """It covers as many of `tokens` as others can go on from. Whoever makes it holds it."""
        tokens = table.resume_point(tokens)
        self.table = table.share(0, tokens)
        self._holders = 1
        self.tokens = tokens
        self.blocks: array[int] = self.table.blocks  # The last may be filled only in part.
        self.full_blocks: int = tokens // table.block_size

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.table.release()
