"""Normalisation."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if `centered`."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.epsilon, self.centered)
