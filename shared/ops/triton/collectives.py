"""Collectives that do not make the host wait for the GPU in a small step."""

from collections.abc import Callable

from torch import Tensor

from baton.shared.moe.exchange import ExpertInputs, run_in_fixed_places
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.pytorch.collectives import TorchCollectives

# The limit on all ranks' rows together, since a row takes a place for each choice on every rank.
_MOST_ROWS = 512


class TritonCollectives(TorchCollectives):
    def run_experts(
        self,
        x: Tensor,
        choices: Tensor,
        expert_map: ExpertMap,
        run: Callable[[ExpertInputs], Tensor],
    ) -> Tensor:
        if self.exchange != "low_latency" or sum(self.rank_rows) > _MOST_ROWS:
            return super().run_experts(x, choices, expert_map, run)
        world = self._communicator(expert_map.rank_info.world)
        return run_in_fixed_places(world, self.rank_rows, x, choices, expert_map, run)
