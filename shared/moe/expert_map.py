"""The map from one layer's experts to the slots that hold them."""

import torch

from baton.shared.moe.placement import Placement, first_placement
from baton.shared.parallel.layout import RankInfo


class ExpertMap:
    """Where a layer's experts are, and how often this rank has chosen each. A slot holds one copy
    of an expert, and each expert group has an equal run of slots.

    Recorded programs point at its tensors, so those change in place, and only between steps.
    """

    def __init__(self, rank_info: RankInfo, experts: int, device: torch.device) -> None:
        layout = rank_info.layout
        self.rank_info = rank_info
        self.slots_per_group = (experts + layout.redundant) // layout.ep
        most_copies = min(layout.ep, 1 + layout.redundant)
        # For each expert, the number of its slots and then those slots.
        self.copies = torch.zeros(experts, 1 + most_copies, dtype=torch.int32, device=device)
        # How often this rank's rows have chosen each expert, modulo 2^32.
        self.loads = torch.zeros(experts, dtype=torch.int32, device=device)
        self.set_placement(first_placement(experts, layout.redundant))

    def set_placement(self, placement: Placement) -> None:
        rows = [[0] * self.copies.shape[1] for _ in self.copies]
        for slot, expert in enumerate(placement):
            rows[expert][0] += 1
            rows[expert][rows[expert][0]] = slot
        self.copies.copy_(torch.tensor(rows))
        self.placement = placement

    @property
    def local_experts(self) -> Placement:
        """The expert in each slot of this rank's group."""
        first = self.rank_info.ep_rank * self.slots_per_group
        return self.placement[first : first + self.slots_per_group]
