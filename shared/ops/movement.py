"""The operations that move activations between ranks. None of them adds anything up: ranks split
outputs and never a sum, so a layout cannot change a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from baton.shared.moe.directory import Directory
from baton.shared.parallel.layout import Team


class Products(NamedTuple):
    """The work that has come to this rank's experts."""

    x: Tensor  # [arrived rows, hidden]
    experts: Tensor  # [products, 1] int32: which of this rank's
    sources: Tensor  # [products, 1] int32, ascending: which row of x


class Movement(ABC):
    def gather_columns(self, x: Tensor, team: Team, total: int) -> Tensor:
        """The members' shares of the last dimension, side by side. All have the same rows."""
        return x if team.size == 1 else self._gather_columns(x, team, total)

    def own_rows(self, x: Tensor, replica: Team) -> Tensor:
        """This rank's share of its replica's rows. From here on those are the only rows."""
        return x if replica.size == 1 else self._own_rows(x, replica)

    def gather_rows(self, x: Tensor, replica: Team) -> Tensor:
        """Undoes `own_rows`."""
        return x if replica.size == 1 else self._gather_rows(x, replica)

    @abstractmethod
    def round_trip(
        self, x: Tensor, choices: Tensor, directory: Directory, run: Callable[[Products], Tensor]
    ) -> Tensor:
        """Takes rows to their chosen experts and returns [rows, chosen, hidden]. In between, the
        rows are this rank's products, and `run` gives its slice of each: [products, 1, slice]."""

    @abstractmethod
    def _gather_columns(self, x: Tensor, team: Team, total: int) -> Tensor: ...

    @abstractmethod
    def _own_rows(self, x: Tensor, replica: Team) -> Tensor: ...

    @abstractmethod
    def _gather_rows(self, x: Tensor, replica: Team) -> Tensor: ...
