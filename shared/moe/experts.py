"""Expert arithmetic. It knows nothing of where tokens come from."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.moe.directory import Directory
from baton.shared.ops.interface import Matrices, Ops


@dataclass(frozen=True)
class Experts:
    """This rank's slice of the outputs of its group's experts."""

    gate_up: Matrices
    down: Matrices
    directory: Directory

    @property
    def tensors(self) -> list[Tensor]:
        """All the weights. The first dimension of each is the slot."""
        parts = ((each.data, each.scales, each.bias) for each in (self.gate_up, self.down))
        return [tensor for part in parts for tensor in part if tensor is not None]

    def __call__(
        self, ops: Ops, x: Tensor, choices: Tensor, sources: Tensor | None = None
    ) -> Tensor:
        """[rows, chosen, slice of hidden], unweighted."""
        inner = ops.grouped_linear(x, self.gate_up, choices, sources)
        team, width = self.directory.rank_info.expert_group, self.down.format.inputs
        return ops.grouped_linear(ops.move.gather_columns(inner, team, width), self.down, choices)
