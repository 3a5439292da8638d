"""The dense feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class MLP:
    """A gated SiLU MLP. Each rank of a replica computes a shard of the intermediate activations."""

    gate_up: JoinedLinear
    down: SplitLinear

    def __call__(self, ops: Ops, x: Tensor, scale: float, residual: Tensor) -> Tensor:
        return self.down.from_shards(ops, self.gate_up(ops, x), scale, residual)
