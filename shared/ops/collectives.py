"""The operations that copy activations between ranks.

None of them adds anything up. Ranks split outputs and never a sum, so the parallel layout cannot
change a result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from baton.shared.moe.exchange import ExpertInputs
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.parallel.layout import RankGroup


class Collectives(ABC):
    """The collective operations, which a forward pass calls through `ops.comm`. In a group of one
    rank, the gathers and `shard_rows` return their input."""

    def gather_columns(self, x: Tensor, group: RankGroup, total: int) -> Tensor:
        """All-gathers the last dimension, of size `total`. All members must have the same rows."""
        return x if group.size == 1 else self._gather_columns(x, group, total)

    def shard_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        """Returns this rank's shard of its replica's rows. Later operations see only those rows."""
        return x if tp_group.size == 1 else self._shard_rows(x, tp_group)

    def gather_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        """All-gathers the rows that `shard_rows` divided."""
        return x if tp_group.size == 1 else self._gather_rows(x, tp_group)

    @abstractmethod
    def run_experts(
        self,
        x: Tensor,
        choices: Tensor,
        expert_map: ExpertMap,
        run: Callable[[ExpertInputs], Tensor],
    ) -> Tensor:
        """Sends rows to the ranks of their chosen experts, and returns the experts' outputs as
        [rows, chosen, hidden].

        On each rank, `run` gets the (token, expert) pairs that arrived there, which are the rows
        while it runs. It returns this rank's slice of each output: [pairs, 1, slice].
        """

    @abstractmethod
    def _gather_columns(self, x: Tensor, group: RankGroup, total: int) -> Tensor: ...

    @abstractmethod
    def _shard_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor: ...

    @abstractmethod
    def _gather_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor: ...
