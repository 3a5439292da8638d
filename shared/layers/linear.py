"""A linear layer whose outputs are divided among a replica's ranks."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Matrices, Ops
from baton.shared.parallel.layout import Team


@dataclass(frozen=True)
class SplitLinear:
    """Dividing the inputs would save a gather, but the partial sums would round differently."""

    share: Matrices
    team: Team
    outputs: int

    @property
    def inputs(self) -> int:
        return self.share.format.inputs

    def __call__(
        self, ops: Ops, x: Tensor, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        columns = self.team.share(self.outputs)
        own = None if residual is None else residual[:, columns.start : columns.stop]
        y = ops.linear(x, self.share, scale, own)
        return ops.move.gather_columns(y, self.team, self.outputs)

    def of_shares(self, ops: Ops, x: Tensor, scale: float, residual: Tensor) -> Tensor:
        """For an input of which each rank has computed its share."""
        return self(ops, ops.move.gather_columns(x, self.team, self.inputs), scale, residual)
