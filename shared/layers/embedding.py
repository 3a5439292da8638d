"""The embedding of tokens."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.ops.interface import Matrices, Ops
from baton.shared.parallel.layout import RankGroup


@dataclass(frozen=True)
class Embedding:
    table: Tensor | Matrices  # this rank's shard of the columns, or the whole as a matrix
    group: RankGroup
    width: int

    def __call__(self, ops: Ops, scale: float = 1.0) -> Tensor:
        x = ops.embed(self.table, scale)
        if isinstance(self.table, Matrices):
            return x
        return ops.comm.gather_columns(x, self.group, self.width)
