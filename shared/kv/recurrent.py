"""The pool and the block table of a model with recurrent layers.

Such layers keep one state of a fixed size in place of a row for each token. A state has a slot of
its own, beside the blocks of the other layers, and a sequence can go on only from a position whose
state was kept. States are kept at these positions:

- The checkpoint, a little before a prompt's end. The hand-off sends it, and the prompt's other
  samples begin from it. So can the next turn, even if the template rewrites the prompt's ending.
- Where the cached blocks of another sequence end, since a third may share as much.
- The latest multiple of SAVE_EVERY in an answer.
- Each draft token, until the step has shown which drafts were right.
"""

from collections.abc import Sequence

from baton.shared.kv.pool import (
    STATE_GRID,
    BlockHashes,
    BlockPool,
    BlockTable,
    SharedPrefix,
    checkpoint_of,
)
from baton.shared.ops.batch import NO_STATE, StateSegment, slots_of

SAVE_EVERY = 128


class RecurrentTable(BlockTable):
    """A block table that also holds references to states."""

    _pool: "RecurrentPool"

    def __init__(
        self, pool: "RecurrentPool", filled: Sequence[int], prefix: SharedPrefix | None = None
    ) -> None:
        super().__init__(pool, filled, prefix)
        self.checkpoint = NO_STATE
        self._checkpoint_at = 0
        self._has_checkpoint = False  # That of a short prompt is at 0, and needs no slot.
        self._latest = NO_STATE  # the state after the computed tokens
        self._own = NO_STATE  # the one slot that steps may overwrite
        self._arriving = NO_STATE  # which of its slots a `KVSource` is filling
        self._written: dict[int, int] = {}  # by position, the slots that the step under way fills
        self._wanted: set[int] = set()  # positions in the first `_known` tokens, for the cache
        self._known = 0
        self._in_answer: list[bytes] = []  # the hashes of the answer's cached states

    def begin(self, start: int, source: int, prompt_length: int, tokens: int, matched: int) -> None:
        """Starts from the state `source`, which follows `start` of the sequence's `tokens`. The
        prefix cache has the blocks of `matched` tokens."""
        states, at = self._pool.states, checkpoint_of(prompt_length)
        self._latest, self._known = self._hold(source), tokens
        self._own = states.take()
        if start <= at:
            self._checkpoint_at, self._has_checkpoint = at, True
            self.checkpoint = states.take() if start < at else self._hold(source)
        self._wanted = {at - at % self.block_size} | ({matched} if matched < at else set())

    @property
    def shares_prompt(self) -> bool:
        return self._has_checkpoint

    @property
    def most_drafts(self) -> int:
        """Drafts take only free slots, so that they evict nothing."""
        return self._pool.states.num_blocks - self._pool.states.occupied

    def resume_point(self, end: int) -> int:
        return self._checkpoint_at if self._checkpoint_at <= end else 0

    def state_segments(self, start: int, count: int, drafts: int) -> list[StateSegment]:
        states, end, self._arriving = self._pool.states, start + count, NO_STATE
        self._written = {at: states.take() for at in range(end + 1, end + drafts + 1)}
        if start < self._checkpoint_at <= end:
            self._written[self._checkpoint_at] = self._hold(self.checkpoint)
        for at in {*self._wanted, self._multiple(end)} - self._written.keys():
            if start < at <= end and self._is_cached(at) and states.available:
                self._written[at] = states.take()
        if end not in self._written:
            self._written[end] = self._hold(self._own)
        segments, source = [], self._latest
        for at, target in sorted(self._written.items()):
            segments.append(StateSegment(at, source, target))
            source = target
        return segments

    def expect_state(self, start: int, end: int) -> range:
        self._arriving = self.checkpoint if end == self._checkpoint_at else self._own
        return self._pool.state_rows(end)

    def held_state(self, computed: int) -> range:
        return range(self._pool.states.block_size if self.resume_point(computed) else 0)

    def state_at(self, position: int, computed: int) -> "RecurrentTable | None":
        states, slot = self._pool.states, self.checkpoint
        if position != self._checkpoint_at:
            slot = self._latest if position == computed else NO_STATE
        if slot == NO_STATE or (slot == self._own and not states.available):
            return None
        table = self._pool.new_table([])
        table.checkpoint = self._hold(slot)
        if slot == self._own:  # The next step must leave it as it is.
            self._own = states.take()
            states.drop(slot)
        return table

    def state_slots(self, start: int, end: int) -> list[int]:
        assert self._exchanged != NO_STATE
        return slots_of([self._exchanged], self._pool.states.block_size, start, end)

    def publish(self, hashes: BlockHashes, computed: int) -> None:
        """Takes the state at `computed`, which a step has written or else a `KVSource`."""
        super().publish(hashes, computed)
        written = self._written or {computed: self._hold(self._arriving)}
        self._arriving = NO_STATE
        self._drop(self._latest)
        self._latest, self._written = self._hold(written[computed]), {}
        for at, slot in sorted(written.items()):
            if at <= computed and slot != self._own and self._is_cached(at):
                self._enter(hashes.of(at // self.block_size - 1, self._pool), slot, at)
            self._drop(slot)
        if computed > self._known:  # Whoever needs the checkpoint has taken it by now.
            self._drop(self.checkpoint)
            self.checkpoint, self._checkpoint_at, self._has_checkpoint = NO_STATE, 0, False
        # A state replaces the one before, once a prompt that ends here could go on from it.
        while len(self._in_answer) > 1 and self._multiple(computed) <= checkpoint_of(computed):
            self._pool.states.forget(self._in_answer.pop(0))

    def share(self, start: int, end: int) -> "RecurrentTable":
        """The second table holds the checkpoint too."""
        table = super().share(start, end)
        assert isinstance(table, RecurrentTable)
        table.checkpoint, table._checkpoint_at = self._hold(self._exchanged), self._checkpoint_at
        return table

    def release(self) -> None:
        super().release()
        for slot in (self._own, self._latest, self.checkpoint, *self._written.values()):
            self._drop(slot)
        self._own = self._latest = self._arriving = self.checkpoint = NO_STATE
        self._checkpoint_at, self._written = 0, {}

    @property
    def _exchanged(self) -> int:
        """The slot that is being filled, or else the one that is handed off."""
        return self.checkpoint if self._arriving == NO_STATE else self._arriving

    def _multiple(self, position: int) -> int:
        """Returns the last position, up to this one, at which an answer's state is cached."""
        every = max(1, SAVE_EVERY // self.block_size) * self.block_size
        return position - position % every

    def _is_cached(self, at: int) -> bool:
        is_wanted = at in self._wanted or (at >= self._known and at == self._multiple(at))
        return is_wanted and self._pool.states.prefix_caching

    def _enter(self, content: bytes, slot: int, at: int) -> None:
        self._pool.states.publish(slot, content)
        if at >= self._known and self._pool.states.find(content) == slot:
            self._in_answer.append(content)

    def _hold(self, slot: int) -> int:
        if slot != NO_STATE:
            self._pool.states.hold(slot)
        return slot

    def _drop(self, slot: int) -> None:
        if slot != NO_STATE:
            self._pool.states.drop(slot)


class RecurrentPool(BlockPool):
    """Its `states` are a second pool, whose blocks are the slots of states. A cached state has the
    hash of the block that ends at its position."""

    states: BlockPool
    state_grid = STATE_GRID

    def state_rows(self, position: int) -> range:
        """The rows are a state's layers."""
        return range(self.states.block_size)

    def new_table(
        self, filled: Sequence[int], prefix: SharedPrefix | None = None
    ) -> RecurrentTable:
        return RecurrentTable(self, filled, prefix)

    def cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        found = self._last_state(hashes, 0, super().cached_tokens(hashes, tokens), tokens)
        return found[0] if found else 0

    def nearly_cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        in_blocks = super().cached_tokens(hashes, tokens)
        cached = self.cached_tokens(hashes, tokens)
        state_is_near = cached and in_blocks - cached <= SAVE_EVERY + 3 * STATE_GRID // 2
        return in_blocks if state_is_near else cached

    def reserve(
        self,
        hashes: BlockHashes,
        tokens: int,
        spare: int = 0,
        reusable: int | None = None,
        prefix: SharedPrefix | None = None,
        prompt_length: int | None = None,
    ) -> RecurrentTable | None:
        prompt_length, shared = prompt_length or tokens, prefix.full_blocks if prefix else 0
        hits = self._cached_blocks(hashes, tokens if reusable is None else reusable + 1, shared)
        matched = (shared + len(hits)) * self.block_size
        start, source = 0, NO_STATE
        if found := self._last_state(hashes, shared * self.block_size, matched, prompt_length):
            start, source = found
        elif prefix and prefix.tokens:
            assert isinstance(prefix.table, RecurrentTable)
            start, source = prefix.tokens, prefix.table.checkpoint
        is_idle = source != NO_STATE and not self.states.is_held(source)
        needed = 1 + (start < checkpoint_of(prompt_length)) + is_idle
        if needed + (self.states.num_blocks // 2 if spare else 0) > self.states.available:
            return None
        if (table := super().reserve(hashes, tokens, spare, start, prefix)) is None:
            return None
        assert isinstance(table, RecurrentTable)
        table.begin(start, source, prompt_length, tokens, matched)
        return table

    def _last_state(
        self, hashes: BlockHashes, after: int, up_to: int, prompt_length: int
    ) -> tuple[int, int] | None:
        """Returns the position and the slot of the last cached state in a range. It passes over the
        prompt's tail, because a sequence that began there would have no checkpoint."""
        tail = range(checkpoint_of(prompt_length) + 1, prompt_length + 1)
        for at in range(up_to, after, -self.block_size):
            slot = self.states.find(hashes.of(at // self.block_size - 1, self))
            if slot is not None and at not in tail:
                return at, slot
        return None
