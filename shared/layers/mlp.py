"""The dense feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.ops.interface import Matrices, Ops


@dataclass(frozen=True)
class MLP:
    """A gated MLP. Each rank of a replica computes a shard of the intermediate activations."""

    gate_up: JoinedLinear
    down: SplitLinear
    output_gate: Matrices | None = None  # The sigmoid of its one output scales the MLP's.

    def __call__(
        self, ops: Ops, x: Tensor, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        inner = self.gate_up(ops, x)
        if self.output_gate:
            inner = ops.sigmoid_gate(ops.linear(x, self.output_gate), inner)
        return self.down.from_shards(ops, inner, scale, residual)
