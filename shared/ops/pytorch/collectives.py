"""Collectives on torch.distributed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.moe.exchange import ExpertInputs, TokenExchange
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.collectives import Collectives
from baton.shared.parallel.communicators import Communicators
from baton.shared.parallel.layout import RankGroup
from baton.shared.parallel.torch_communicator import TorchCommunicator


@dataclass
class TorchCollectives(Collectives):
    """The collectives of one step. The native back end also uses them between hosts."""

    communicators: Communicators
    exchange: str
    rank_rows: Sequence[int]  # the rows that each rank takes to the experts

    def _communicator(self, group: RankGroup) -> TorchCommunicator:
        link = self.communicators.links[group]
        assert isinstance(link, TorchCommunicator)
        return link

    def _gather_columns(self, x: Tensor, group: RankGroup, total: int) -> Tensor:
        widths = [len(share) for share in group.shards(total)]
        parts = self._communicator(group).all_gather(x.movedim(-1, 0), widths)
        return torch.cat([part.movedim(0, -1) for part in parts], dim=-1).contiguous()

    def _shard_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        first = sum(self.rank_rows[tp_group.ranks[0] : tp_group.rank])
        return x[first : first + self.rank_rows[tp_group.rank]]

    def _gather_rows(self, x: Tensor, tp_group: RankGroup) -> Tensor:
        counts = [self.rank_rows[rank] for rank in tp_group.ranks]
        return torch.cat(self._communicator(tp_group).all_gather(x, counts))

    def run_experts(
        self,
        x: Tensor,
        choices: Tensor,
        expert_map: ExpertMap,
        run: Callable[[ExpertInputs], Tensor],
    ) -> Tensor:
        exchange = self.start_exchange(x, choices, expert_map)
        return exchange.send_back(run(exchange.inputs))

    def start_exchange(self, x: Tensor, choices: Tensor, expert_map: ExpertMap) -> TokenExchange:
        """Sends the rows to their experts: the first half of `run_experts`."""
        group = self._communicator(expert_map.rank_info.world)
        return TokenExchange(group, self.exchange, self.rank_rows, x, choices, expert_map)
