"""Linear layers that are more than one product: divided among ranks, or joined."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import SILU, Activation, Matrices, Ops
from baton.shared.parallel.layout import RankGroup


@dataclass(frozen=True)
class SplitLinear:
    """A column-parallel linear layer: each rank computes a shard of the outputs, and all gather
    them. Dividing the inputs would save a gather, but the partial sums would round differently."""

    shard: Matrices
    group: RankGroup
    outputs: int

    @property
    def inputs(self) -> int:
        return self.shard.format.inputs

    def __call__(
        self, ops: Ops, x: Tensor, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        columns = self.group.shard(self.outputs)
        own = None if residual is None else residual[:, columns.start : columns.stop]
        y = ops.linear(x, self.shard, scale, own)
        return ops.comm.gather_columns(y, self.group, self.outputs)

    def from_shards(
        self, ops: Ops, x: Tensor, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        """Applies the layer to an input of which each rank has only its shard, by gathering it
        first."""
        return self(ops, ops.comm.gather_columns(x, self.group, self.inputs), scale, residual)


@dataclass(frozen=True)
class JoinedLinear:
    """Several projections of one input, side by side or, if `gated`, as the `activation` of two.
    They are one matrix unless their checkpoint encodes them differently."""

    parts: Sequence[Matrices]
    gated: bool
    activation: Activation = SILU

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self._join(ops, [ops.linear(x, part) for part in self.parts])

    def grouped(self, ops: Ops, x: Tensor, choices: Tensor, sources: Tensor | None) -> Tensor:
        """Applies each row's chosen matrices, as `Ops.grouped_linear` does."""
        return self._join(ops, [ops.grouped_linear(x, p, choices, sources) for p in self.parts])

    def _join(self, ops: Ops, results: Sequence[Tensor]) -> Tensor:
        if self.gated and len(results) == 2:
            return ops.gate(results[0], results[1], self.activation)
        return functools.reduce(ops.concat, results)
