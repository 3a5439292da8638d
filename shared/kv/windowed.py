"""The pool and the block table of a model with windowed layers.

Their keys have blocks of their own, beside those of the other layers. A table takes them as its
steps need them, and drops each when the window has passed it. A sequence can go on only from a
position whose whole window is at hand.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from baton.shared.kv.pool import (
    STATE_GRID,
    BlockHashes,
    BlockPool,
    BlockTable,
    SharedPrefix,
    checkpoint_of,
)
from baton.shared.ops.batch import WindowBlocks


@dataclass(frozen=True)
class Window:
    """A table keeps a little more than the window. So the next turn of a conversation finds whole
    blocks in the prefix cache, even if the template rewrites the last tokens of this one."""

    size: int
    rate: int = 1  # Every worker's blocks are a multiple of it.

    @property
    def grid(self) -> int:
        return math.lcm(STATE_GRID, self.rate)

    def seen_from(self, position: int) -> int:
        """Returns the first position that the token at this one reads."""
        return max(0, position + 1 - self.size)

    def needed_from(self, position: int) -> int:
        """Returns `seen_from`, rounded down to the grid."""
        return self.seen_from(position) // self.grid * self.grid

    def kept_from(self, computed: int) -> int:
        """Returns the first position that a table keeps, once it has so many tokens."""
        return self.needed_from(checkpoint_of(computed, self.grid))

    def most_blocks(self, block_size: int) -> int:
        """Returns the most blocks that a table keeps between steps."""
        return math.ceil((self.size + 2 * self.grid + STATE_GRID // 2) / block_size) + 1


class WindowTable(BlockTable):
    """A block table that also holds the blocks of its window."""

    _pool: "WindowPool"

    def __init__(
        self, pool: "WindowPool", filled: Sequence[int], prefix: SharedPrefix | None = None
    ) -> None:
        super().__init__(pool, filled, prefix)
        self._placed: dict[int, int] = {}  # by their index in the table
        self._spare: list[int] = []  # taken on admission, so that its window is sure to fit
        self._oldest = 0  # the first position that it has
        self._arriving = 0  # what that will be, if a `KVSource` succeeds
        self._next: int | None = None  # the index of the next token's block
        self._copied_block: int | None = None
        self._prompt_end = 0  # the position of the prompt's last token
        self._valued: list[range] = []  # positions that later prompts are likely to need

    def begin(self, window: dict[int, int], spare: int, prompt_length: int, matched: int) -> None:
        """Starts after its cached tokens, which have this `window`. The prefix cache has the other
        layers' blocks of `matched` tokens."""
        pool, size, prefix = self._pool, self.block_size, self._prefix
        self._next, self._prompt_end = self.cached_tokens // size, prompt_length - 1
        self._placed, self._oldest = window, min(window, default=self._next) * size
        if prefix and prefix.tokens >= self.cached_tokens:
            assert isinstance(prefix.table, WindowTable)
            self._oldest = prefix.table._oldest
            if prefix.tokens > self.cached_tokens:
                self._copied_block = prefix.table._placed[self._next]
        for block in window.values():
            pool.states.hold(block)
        self._spare = [pool.states.take() for _ in range(spare)][::-1]
        ends = self.cached_tokens, matched, prompt_length
        self._valued = [range(pool.window.kept_from(end) - size + 1, end) for end in ends]

    @property
    def shares_prompt(self) -> bool:
        return self._oldest <= self._pool.window.seen_from(self._prompt_end)

    def resume_point(self, end: int) -> int:
        return self._prompt_end if self._prompt_end <= end else 0

    def grow(self, tokens: int) -> bool:
        """The window gets the next token's block, and those that the table grows by."""
        if self._next is None:
            return super().grow(tokens)
        added = range(len(self.blocks), self._pool.blocks_for(tokens))
        missing = sorted({self._next, *added} - self._placed.keys())
        if len(missing) > self._obtainable or not super().grow(tokens):
            return False
        for index in missing:
            self._place(index)
        return True

    def fit(self, start: int, count: int) -> int:
        for index in range(start // self.block_size, self._pool.blocks_for(start + count)):
            if index not in self._placed:
                if not self._obtainable:
                    return index * self.block_size - start
                self._place(index)
        return count

    def window_blocks(self) -> WindowBlocks:
        first = self._oldest // self.block_size
        indices = itertools.takewhile(self._placed.__contains__, itertools.count(first))
        blocks = WindowBlocks(first, [self._placed[at] for at in indices], self._copied_block)
        self._copied_block, self._arriving = None, 0
        return blocks

    def expect_state(self, start: int, end: int) -> range:
        window = self._pool.window
        first = min(window.needed_from(end), window.kept_from(self._prompt_end + 1))
        rows = range(max(start, first), end)
        self._arriving = rows.start if rows.start > start else 0
        self.fit(rows.start, len(rows))
        return rows

    def held_state(self, computed: int) -> range:
        return range(self._oldest, computed)

    def state_at(self, position: int, computed: int) -> BlockTable | None:
        return self.share(0, 0) if self._oldest <= self._pool.window.needed_from(position) else None

    def state_slots(self, start: int, end: int) -> list[int]:
        size = self.block_size
        return [self._placed[at // size] * size + at % size for at in range(start, end)]

    def publish(self, hashes: BlockHashes, computed: int) -> None:
        """Also drops the blocks that the window has passed. Most of those are worth keeping only
        while the prefix cache has room to spare."""
        super().publish(hashes, computed)
        pool, size, passed = self._pool, self.block_size, self._oldest // self.block_size
        assert self._next is not None
        self._oldest = max(self._oldest, self._arriving)
        if pool.states.prefix_caching:
            for index in range(max(self._next, pool.blocks_for(self._oldest)), computed // size):
                pool.states.publish(self._placed[index], hashes.of(index, pool))
        self._next = computed // size
        self._oldest = max(self._oldest, pool.window.kept_from(computed) // size * size)
        for index in range(passed, self._oldest // size):
            if index in self._placed:
                is_valued = any(index * size in each for each in self._valued)
                pool.states.drop(self._placed.pop(index), expendable=not is_valued)

    def share(self, start: int, end: int) -> "WindowTable":
        """The second table holds the window too."""
        table = super().share(start, end)
        assert isinstance(table, WindowTable)
        table._placed, table._oldest = dict(self._placed), self._oldest
        for block in self._placed.values():
            self._pool.states.hold(block)
        return table

    def release(self) -> None:
        super().release()
        for block in (*self._spare, *reversed(self._placed.values())):
            self._pool.states.drop(block)
        self._placed, self._spare = {}, []

    def window_before(self, index: int) -> dict[int, int]:
        return {at: block for at, block in self._placed.items() if at < index}

    @property
    def _obtainable(self) -> int:
        return len(self._spare) + self._pool.states.available

    def _place(self, index: int) -> None:
        self._placed[index] = self._spare.pop() if self._spare else self._pool.states.take()


class WindowPool(BlockPool):
    """Its `states` are a second pool, for the windows. A cached block there has the hash of the
    other layers' block at the same positions."""

    states: BlockPool

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        idle_limit: int,
        lookahead: int,
        replica: int,
        states: BlockPool,
        window: Window,
    ) -> None:
        super().__init__(num_blocks, block_size, idle_limit, lookahead, replica, states)
        self.window, self.state_grid = window, window.grid

    def state_rows(self, position: int) -> range:
        return range(self.window.needed_from(position), position)

    def new_table(self, filled: Sequence[int], prefix: SharedPrefix | None = None) -> WindowTable:
        return WindowTable(self, filled, prefix)

    def cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        matched = len(self._cached_blocks(hashes, tokens))
        return self._last_window(hashes, 0, matched, tokens)[0] * self.block_size

    def reserve(
        self,
        hashes: BlockHashes,
        tokens: int,
        spare: int = 0,
        reusable: int | None = None,
        prefix: SharedPrefix | None = None,
        prompt_length: int | None = None,
    ) -> WindowTable | None:
        states, size, shared = self.states, self.block_size, prefix.full_blocks if prefix else 0
        hits = self._cached_blocks(hashes, tokens if reusable is None else reusable + 1, shared)
        start, window = self._last_window(hashes, shared, shared + len(hits), tokens)
        if prefix and start == shared:
            assert isinstance(prefix.table, WindowTable)
            window = prefix.table.window_before(shared)
        new = min(self.blocks_for(tokens) - start, self.window.most_blocks(size))
        needed = new + sum(not states.is_held(block) for block in window.values())
        if needed + spare * states.num_blocks // self.num_blocks > states.available:
            return None
        if (table := super().reserve(hashes, tokens, spare, start * size, prefix)) is None:
            return None
        assert isinstance(table, WindowTable)
        table.begin(window, new, prompt_length or tokens, (shared + len(hits)) * size)
        return table

    def _last_window(
        self, hashes: BlockHashes, after: int, end: int, tokens: int
    ) -> tuple[int, dict[int, int]]:
        """Returns the last index, from `after` to `end`, at which a sequence of so many `tokens`
        finds its window in the prefix cache, and that window."""
        size, kept = self.block_size, self.window.kept_from(tokens)
        found: dict[int, int] = {}
        for index in reversed(range(end)):
            if end <= after:
                break
            if (block := self.states.find(hashes.of(index, self))) is None:
                end, found = index, {}
                continue
            found[index] = block
            if index * size <= min(self.window.seen_from(end * size), kept):
                return end, dict(reversed(found.items()))
        return after, {}
