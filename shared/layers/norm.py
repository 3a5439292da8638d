"""Normalisation."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Ops


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor
    epsilon: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)
