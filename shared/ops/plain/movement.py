"""Movement between ranks on torch.distributed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.moe.directory import Directory
from baton.shared.moe.exchange import Trip
from baton.shared.ops.movement import Movement, Products
from baton.shared.parallel.group import Group
from baton.shared.parallel.layout import Team
from baton.shared.parallel.network import Network


@dataclass
class TorchMovement(Movement):
    network: Network
    exchange: str
    shares: Sequence[int]  # the rows that each rank takes to the experts

    def _group(self, team: Team) -> Group:
        link = self.network.links[team]
        assert isinstance(link, Group)
        return link

    def _gather_columns(self, x: Tensor, team: Team, total: int) -> Tensor:
        widths = [len(share) for share in team.shares(total)]
        parts = self._group(team).all_gather(x.movedim(-1, 0), widths)
        return torch.cat([part.movedim(0, -1) for part in parts], dim=-1).contiguous()

    def _own_rows(self, x: Tensor, replica: Team) -> Tensor:
        first = sum(self.shares[replica.ranks[0] : replica.rank])
        return x[first : first + self.shares[replica.rank]]

    def _gather_rows(self, x: Tensor, replica: Team) -> Tensor:
        counts = [self.shares[rank] for rank in replica.ranks]
        return torch.cat(self._group(replica).all_gather(x, counts))

    def round_trip(
        self, x: Tensor, choices: Tensor, directory: Directory, run: Callable[[Products], Tensor]
    ) -> Tensor:
        trip = self.start_trip(x, choices, directory)
        return trip.back(run(trip.products))

    def start_trip(self, x: Tensor, choices: Tensor, directory: Directory) -> Trip:
        group = self._group(directory.rank_info.everyone)
        return Trip(group, self.exchange, self.shares, x, choices, directory)
