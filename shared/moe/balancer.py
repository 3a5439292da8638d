"""The expert load balancer (EPLB). It runs on the leader, and decides when experts move."""

import logging
from collections import deque

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from baton.shared.moe.placement import Placement, first_placement, imbalance, place
from baton.shared.options import Balancing
from baton.shared.parallel.layout import ParallelLayout

log = logging.getLogger(__name__)

# A new placement is used only if it cuts the busiest group's load below this fraction.
WORTHWHILE = 0.98


class FetchExperts(Struct, frozen=True, tag=True):
    """Tells every rank to start fetching the experts that it will hold of one layer."""

    layer: int
    placement: Placement


class SwitchExperts(Struct, frozen=True, tag=True):
    """Tells every rank to put the experts that it fetched in place, before it runs the step."""


RebalanceAction = FetchExperts | SwitchExperts


class Balancer:
    """Tracks the experts' loads over a window of steps, and plans better placements.

    Layers move one at a time, so a rank needs spare memory for one layer only. Without `options` it
    only measures.
    """

    def __init__(
        self, layout: ParallelLayout, layers: int, experts: int, options: Balancing | None
    ) -> None:
        self._options = options
        self._groups = layout.ep
        self._first = first_placement(experts, layout.redundant)
        self._placements = [self._first] * layers
        self._counted = np.zeros((layers, experts), np.uint32)
        self._window: deque[NDArray[np.uint32]] = deque()
        self._window_size = (options or Balancing()).window
        self._loads = np.zeros((layers, experts))  # summed over the window
        self._steps = 0
        self._due: deque[int] = deque()
        self._fetching: FetchExperts | None = None

    @property
    def imbalance(self) -> float:
        """The busiest expert group's load over the mean load, averaged over the layers."""
        pairs = zip(self._loads, self._placements, strict=True)
        return float(np.mean([imbalance(*pair, self._groups) for pair in pairs]))

    def restart(self) -> None:
        """The ranks have loaded their experts anew, in the first placement."""
        self._placements = [self._first] * len(self._placements)
        self._due, self._fetching = deque(), None

    def record(self, counted: NDArray[np.uint32]) -> None:
        """Takes the counts after a step: all choices so far, as [layers, experts] modulo 2^32."""
        self._window.append(counted - self._counted)
        self._counted = counted
        self._loads += self._window[-1]
        if len(self._window) > self._window_size:
            self._loads -= self._window.popleft()
        self._steps += 1

    def actions(self, fetched: bool) -> list[RebalanceAction]:
        """Returns what the ranks must do before the next step. `fetched` says that no rank is still
        fetching."""
        options = self._options
        if options is None or not fetched:
            return []
        actions: list[RebalanceAction] = [self._switch(self._fetching)] if self._fetching else []
        if not self._due and self._steps >= options.interval:
            self._due, self._steps = deque(range(len(self._placements))), 0
            if options.logged:
                log.info("The busiest expert group has %.3f times the mean load", self.imbalance)
        while self._due and not self._fetching:
            self._fetching = fetch = self._plan(self._due.popleft())
            if fetch:
                actions += [fetch] if options.background else [fetch, self._switch(fetch)]
        return actions

    def _plan(self, layer: int) -> FetchExperts | None:
        loads, old = self._loads[layer], self._placements[layer]
        new = place(loads, old, self._groups)
        before, after = (imbalance(loads, each, self._groups) for each in (old, new))
        return FetchExperts(layer, new) if after < WORTHWHILE * before else None

    def _switch(self, fetch: FetchExperts) -> SwitchExperts:
        self._placements[fetch.layer], self._fetching = fetch.placement, None
        return SwitchExperts()
