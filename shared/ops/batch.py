"""The input of one forward pass."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from baton.shared.ops.indexing import Indexers, IndexQueries, TopKeys

NO_STATE = -1  # A segment that begins its sequence has this in place of a source slot.


class StateSegment(NamedTuple):
    """A run of one sequence's tokens, for recurrent layers. It takes the state in the slot
    `source`, and leaves the state at the position `end` in the slot `target`."""

    end: int
    source: int
    target: int


class WindowBlocks(NamedTuple):
    """The stretch of a sequence's block table that windowed layers can reach in one step."""

    first: int  # the index of `blocks[0]` in the whole table
    blocks: list[int]
    copied_block: int | None = None  # as in `ScheduledSequence`

    def slots(self, block_size: int, start: int, end: int) -> list[int]:
        before = self.first * block_size
        return slots_of(self.blocks, block_size, start - before, end - before)


def _ints() -> "array[int]":
    return array("i")


def slots_of(blocks: Sequence[int], block_size: int, start: int, end: int) -> list[int]:
    """Returns the cache slots of the positions from `start` up to `end`, given a block table."""
    return [blocks[at // block_size] * block_size + at % block_size for at in range(start, end)]


@dataclass
class Batch:
    """The tokens of several sequences, end to end with no padding. Each token is a row.

    Mirrors `Step` in csrc/kernel.h. It holds copies, so a later change to a request cannot affect
    it.
    """

    block_size: int
    tokens: "array[int]" = field(default_factory=_ints)  # [rows]
    positions: "array[int]" = field(default_factory=_ints)  # [rows]
    slots: "array[int]" = field(default_factory=_ints)  # [rows]
    row_starts: "array[int]" = field(default_factory=lambda: array("i", [0]))  # [sequences + 1]
    block_starts: "array[int]" = field(default_factory=_ints)  # [sequences]
    blocks: "array[int]" = field(default_factory=_ints)  # the block tables, end to end
    output_rows: "array[int]" = field(default_factory=_ints)  # the rows that need logits
    # Three numbers for each `StateSegment`, whose `end` is a row here and not a position.
    # `segment_starts`, [sequences + 1], has the index of each sequence's first segment.
    state_segments: "array[int]" = field(default_factory=_ints)
    segment_starts: "array[int]" = field(default_factory=lambda: array("i", [0]))
    # For windowed layers, as `slots`, `block_starts` and `blocks` are for the others.
    window_slots: "array[int]" = field(default_factory=_ints)
    window_starts: "array[int]" = field(default_factory=_ints)
    window_blocks: "array[int]" = field(default_factory=_ints)
    decodes: int = 0  # the number of decoding sequences, which come before the prompts
    indexers: Indexers | None = None
    hidden: Tensor | None = None  # [rows, width], for programs that start from hidden states
    # `Lockstep` fills these in: how many rows and output rows each rank sends to the experts, and
    # by which token exchange.
    rank_rows: "array[int]" = field(default_factory=_ints)
    rank_output_rows: "array[int]" = field(default_factory=_ints)
    exchange: str = "all_gather"
    reports_experts: bool = False  # It must be the same for all replicas.

    @classmethod
    def of_states(cls, hidden: Tensor) -> "Batch":
        """Returns a batch for a program that starts from hidden states and uses no cache."""
        batch = cls(block_size=len(hidden), hidden=hidden)
        batch.add([0] * len(hidden), start=0, blocks=[0], outputs=len(hidden))
        return batch

    def add(
        self,
        tokens: Sequence[int],
        start: int,
        blocks: Sequence[int],
        outputs: int,
        scored: range = range(0),
        segments: Sequence[StateSegment] = (),
        window: WindowBlocks | None = None,
    ) -> None:
        """Adds a sequence's tokens from position `start`. Logits are computed for the `scored`
        positions, and then for the last `outputs` tokens."""
        end = start + len(tokens)
        self.tokens.extend(tokens)
        self.positions.extend(range(start, end))
        self.slots.extend(slots_of(blocks, self.block_size, start, end))
        rows = len(self.tokens)
        self.row_starts.append(rows)
        self.block_starts.append(len(self.blocks))
        self.blocks.extend(blocks)
        self.output_rows.extend(range(rows - end + scored.start, rows - end + scored.stop))
        self.output_rows.extend(range(rows - outputs, rows))
        for segment in segments:
            self.state_segments.extend((rows - end + segment.end, segment.source, segment.target))
        self.segment_starts.append(self.segment_starts[-1] + len(segments))
        if window:
            self.window_slots.extend(window.slots(self.block_size, start, end))
            self.window_starts.append(len(self.window_blocks) - window.first)
            self.window_blocks.extend(window.blocks)

    def like(self, decodes: int, hidden: Tensor | None = None) -> "Batch":
        """Returns an empty batch with the same block size and indexers."""
        return Batch(self.block_size, decodes=decodes, indexers=self.indexers, hidden=hidden)

    def select_keys(
        self, top_keys: TopKeys, q: Tensor, weights: Tensor, picks: int, rate: int
    ) -> Tensor:
        """Runs the batch's indexers over a back end's `top_keys`, for `Ops.select_keys`."""
        if not self.tokens:  # An idle replica still runs the step, for the sake of its experts.
            return q.new_empty(0, picks, dtype=torch.int32)
        assert self.indexers is not None
        limits = (torch.frombuffer(self.positions, dtype=torch.int32).to(q.device) + 1) // rate
        lengths = [end - start for start, end in itertools.pairwise(self.row_starts)]
        return self.indexers.select(
            top_keys, IndexQueries(q, weights, limits), lengths, self.decodes
        )

    def rows_of(self, sequence: int) -> slice:
        return slice(self.row_starts[sequence], self.row_starts[sequence + 1])
