"""What the layers of one forward pass share, besides the residual stream."""

from dataclasses import dataclass, field

from torch import Tensor

from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import Ops


@dataclass
class PassContext:
    """The values that one forward pass hands from layer to layer."""

    angles: Tensor  # RoPE's cosines and sines at the batch's positions
    selection: Tensor | None = None  # the positions that the latest indexer picked
    token_inputs: Tensor | None = None  # what layers take from each row's token, side by side
    _other_angles: dict[Rope, Tensor] = field(default_factory=dict)

    def angles_of(self, ops: Ops, rope: Rope | None) -> Tensor:
        """Returns the angles of a RoPE that only some layers have, or else the model's."""
        if rope is None:
            return self.angles
        if rope not in self._other_angles:
            self._other_angles[rope] = rope.angles(ops)
        return self._other_angles[rope]

    def token_input(self, columns: range) -> Tensor:
        assert self.token_inputs is not None
        return self.token_inputs[:, columns.start : columns.stop]
