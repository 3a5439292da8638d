"""Rotary position embeddings."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Ops


@dataclass(frozen=True, eq=False)
class Rope:
    """A model's RoPE frequencies, with any scaling for long contexts already applied."""

    frequencies: Tensor  # [width / 2]
    scale: float = 1.0  # multiplies the cosines and sines
    offset: int = 0  # is added to the positions

    def angles(self, ops: Ops) -> Tensor:
        """Returns the cosines and sines at the batch's positions, for `ops.rotate`."""
        return ops.rotary_angles(self.frequencies, self.scale, self.offset)
