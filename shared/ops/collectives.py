"""The operations that move activations between ranks. None of them adds anything up: ranks split
outputs and never a sum, so a layout cannot change a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from baton.shared.moe.exchange import ExpertInputs
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.parallel.layout import RankGroup


class Collectives(ABC):
    def gather_columns(self, x: Tensor, group: RankGroup, total: int) -> Tensor:
        """The members' shares of the last dimension, side by side. All have the same rows."""
        return x if group.size == 1 else self._gather_columns(x, group, total)

    def shard_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        """This rank's share of its replica's rows. From here on those are the only rows."""
        return x if tp_group.size == 1 else self._shard_rows(x, tp_group)

    def gather_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        """Undoes `shard_rows`."""
        return x if tp_group.size == 1 else self._gather_rows(x, tp_group)

    @abstractmethod
    def run_experts(
        self,
        x: Tensor,
        choices: Tensor,
        expert_map: ExpertMap,
        run: Callable[[ExpertInputs], Tensor],
    ) -> Tensor:
        """Takes rows to their chosen experts and returns [rows, chosen, hidden]. In between, the
        rows are this rank's products, and `run` gives its slice of each: [products, 1, slice]."""

    @abstractmethod
    def _gather_columns(self, x: Tensor, group: RankGroup, total: int) -> Tensor: ...

    @abstractmethod
    def _shard_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor: ...

    @abstractmethod
    def _gather_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor: ...
