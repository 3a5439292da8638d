"""The dense feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Matrices, Ops


@dataclass(frozen=True)
class MLP:
    gate_up: Matrices
    down: Matrices

    def __call__(self, ops: Ops, x: Tensor, scale: float, residual: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up), self.down, scale, residual)
