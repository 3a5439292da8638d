"""Matrices of int8, whose activations are int8 too. csrc/quantize.h rounds in the same way."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.hadamard import hadamard


@dataclass(frozen=True)
class Int8(Encoding):
    """Weights and activations alike have an fp32 scale for each `group` of inputs. The parts are
    the values and the scales.

    If `rotated`, each group first passes through a Hadamard rotation, which spreads its outliers.
    `decode` does not undo it, because a dot product is the same if both sides are rotated.
    """

    version = 1
    tensors = ("data", "scales")
    group: int
    rotated: bool

    @classmethod
    def rotating(cls, inputs: int, largest_group: int = 256) -> "Int8":
        """The encoding for weights that Baton quantises itself. A rotation needs a power of two, so
        the group is the largest one that divides `inputs`."""
        return cls(min(inputs & -inputs, largest_group), rotated=True)

    def row_bytes(self, inputs: int) -> int:
        return inputs + 4 * (inputs // self.group)

    def encode(self, matrix: Tensor) -> Parts:
        rotation = self.group if self.rotated else 1
        x = hadamard(matrix.float(), rotation).unflatten(-1, (-1, self.group))
        largest = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
        values = (x / largest * 127).round().to(torch.int8)
        return values.flatten(-2), largest.squeeze(-1) / (127 * rotation**0.5)

    def decode(self, parts: Parts) -> Tensor:
        values, scales = parts
        groups: Tensor = values.unflatten(-1, (-1, self.group))
        return (groups * scales[..., None]).flatten(-2)

    def round_inputs(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))
