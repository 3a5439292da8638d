"""Moves experts' weights between ranks, on a thread and a communicator that steps do not use."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from baton.shared.moe.balancer import FetchExperts, RebalanceAction
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.moe.placement import Placement
from baton.shared.parallel.torch_communicator import TorchCommunicator
from baton.shared.torch_threads import limit_torch_threads


class ExpertWeights(Protocol):
    """What the mover needs of one layer's experts on this rank."""

    @property
    def expert_map(self) -> ExpertMap: ...

    @property
    def tensors(self) -> list[Tensor]:
        """All the weights. The first dimension of each is the slot."""


class ExpertMover:
    """Carries out the balancer's actions on one rank."""

    def __init__(
        self, layers: Sequence[ExpertWeights], communicator: TorchCommunicator, torch_threads: int
    ) -> None:
        self._layers = layers
        self._communicator = communicator
        self._thread = ThreadPoolExecutor(1, "experts", limit_torch_threads, (torch_threads,))
        self._fetch: Future[Callable[[], None]] | None = None

    @property
    def fetched(self) -> bool:
        """Whether no fetch is under way."""
        return self._fetch is None or self._fetch.done()

    def apply(self, action: RebalanceAction) -> None:
        """Starts a fetch in the background, or waits for the fetch and switches to its experts."""
        if isinstance(action, FetchExperts):
            layer = self._layers[action.layer]
            self._fetch = self._thread.submit(_fetch, layer, action.placement, self._communicator)
        else:
            assert self._fetch is not None
            switch, self._fetch = self._fetch.result(), None
            switch()

    def close(self) -> None:
        """Stops the thread. Abort the communicator first, since a fetch may be waiting on it."""
        self._thread.shutdown()


def _fetch(
    experts: ExpertWeights, placement: Placement, communicator: TorchCommunicator
) -> Callable[[], None]:
    """Exchanges the weights that `placement` moves. Returns a function that installs them and
    updates the map. Until that is called, steps go on with the old placement."""
    expert_map = experts.expert_map
    rank_info, size = expert_map.rank_info, expert_map.slots_per_group
    sent, received = [0] * rank_info.layout.ranks, [0] * rank_info.layout.ranks
    outgoing, incoming = [], []
    for source, target in _copies(expert_map.placement, placement, size):
        # A slice goes to the rank with the same index in the other expert group.
        sender, receiver = (slot // size * rank_info.layout.etp for slot in (source, target))
        if source // size == rank_info.ep_rank:
            sent[receiver + rank_info.etp_group.index] += 1
            outgoing.append(source % size)
        if target // size == rank_info.ep_rank:
            received[sender + rank_info.etp_group.index] += 1
            incoming.append((sender, target % size))
    tensors: list[Tensor] = [each.flatten(1).view(torch.uint8) for each in experts.tensors]
    rows = torch.cat([tensor[outgoing].cpu() for tensor in tensors], dim=1)
    parts = communicator.all_to_all(rows, sent, received).split(
        [t.shape[1] for t in tensors], dim=1
    )

    def switch() -> None:
        slots = [slot for _, slot in sorted(incoming)]
        for tensor, part in zip(tensors, parts, strict=True):
            tensor[slots] = part.to(tensor.device)
        expert_map.set_placement(placement)

    return switch


def _copies(old: Placement, new: Placement, size: int) -> list[tuple[int, int]]:
    """Returns (source, target) for each slot that changes. The source is the nearest copy."""

    def source(target: int) -> int:
        holders = (slot for slot, expert in enumerate(old) if expert == new[target])
        return min(holders, key=lambda slot: abs(slot // size - target // size))

    return [(source(slot), slot) for slot in range(len(new)) if new[slot] != old[slot]]
