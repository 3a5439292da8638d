"""Moves experts' weights between ranks, on a thread and a group that the steps do not use."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from baton.shared.moe.balancer import Fetch, Move
from baton.shared.moe.experts import Experts
from baton.shared.moe.placement import Placement
from baton.shared.parallel.group import Group


class Mover:
    def __init__(self, layers: Sequence[Experts], group: Group) -> None:
        self._layers = layers
        self._group = group
        self._thread = ThreadPoolExecutor(1, "experts")
        self._fetch: Future[Callable[[], None]] | None = None

    @property
    def fetched(self) -> bool:
        return self._fetch is None or self._fetch.done()

    def make(self, move: Move) -> None:
        if isinstance(move, Fetch):
            layer = self._layers[move.layer]
            self._fetch = self._thread.submit(_fetch, layer, move.placement, self._group)
        else:
            assert self._fetch is not None
            switch, self._fetch = self._fetch.result(), None
            switch()


def _fetch(experts: Experts, placement: Placement, group: Group) -> Callable[[], None]:
    """Returns what switches weights and map together. Until then, both are only read."""
    directory = experts.directory
    rank_info, size = directory.rank_info, directory.slots_a_group
    sent, received = [0] * rank_info.layout.ranks, [0] * rank_info.layout.ranks
    outgoing, incoming = [], []
    for source, target in _copies(directory.placement, placement, size):
        # A slice goes to the rank with the same place in the other group.
        giver, taker = (slot // size * rank_info.layout.etp for slot in (source, target))
        if source // size == rank_info.group_number:
            sent[taker + rank_info.expert_group.place] += 1
            outgoing.append(source % size)
        if target // size == rank_info.group_number:
            received[giver + rank_info.expert_group.place] += 1
            incoming.append((giver, target % size))
    tensors: list[Tensor] = [each.flatten(1).view(torch.uint8) for each in experts.tensors]
    rows = torch.cat([tensor[outgoing].cpu() for tensor in tensors], dim=1)
    parts = group.all_to_all(rows, sent, received).split([t.shape[1] for t in tensors], dim=1)

    def switch() -> None:
        slots = [slot for _, slot in sorted(incoming)]
        for tensor, part in zip(tensors, parts, strict=True):
            tensor[slots] = part.to(tensor.device)
        directory.point_to(placement)

    return switch


def _copies(old: Placement, new: Placement, size: int) -> list[tuple[int, int]]:
    """(source, target) for each slot that changes, in order. The nearest copy is the source."""

    def source(target: int) -> int:
        holders = (slot for slot, expert in enumerate(old) if expert == new[target])
        return min(holders, key=lambda slot: abs(slot // size - target // size))

    return [(source(slot), slot) for slot in range(len(new)) if new[slot] != old[slot]]
