"""One process's share of a worker: its weights, its KV storage and its part in each step."""

from collections.abc import Sequence

import torch

from baton.shared.engine.plan import StepPlan
from baton.shared.engine.runner import RolePolicy, Runner
from baton.shared.engine.step_messages import Report
from baton.shared.kv.store import KVStore
from baton.shared.models.loader import Model
from baton.shared.moe.balancer import Move
from baton.shared.moe.mover import Mover
from baton.shared.parallel.network import Network


class Rank:
    """A replica's ranks all get the same logits, so each samples and drafts for itself."""

    def __init__(
        self, model: Model, slots: int, max_rows: int, policy: RolePolicy, network: Network
    ) -> None:
        experts = model.decoder.experts
        self.model = model
        self.store = KVStore(model.backend, model.decoder.caches, slots, model.precision.dtype)
        self.runner = Runner(model, self.store, max_rows, policy, network)
        self._mover = Mover(experts, network.background) if network.background else None
        self._loads = [each.directory.loads for each in experts]

    def loads(self) -> bytes:
        """[layers, experts] in uint32: what this rank's rows have chosen."""
        return torch.stack(self._loads).cpu().numpy().tobytes() if self._loads else b""

    def step(self, plan: StepPlan, moves: Sequence[Move]) -> Report:
        for move in moves:
            assert self._mover is not None
            self._mover.make(move)
        results = self.runner.run(plan)
        return Report(
            results=results if self.model.rank_info.replica.place == 0 else [],
            loads=self.loads() if self.model.rank_info.layout.ranks > 1 else b"",
            fetched=self._mover is None or self._mover.fetched,
        )
