"""All of a worker's ranks, as its engine sees them."""

import contextlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.shared.engine.plan import SequenceResult, StepPlan
from baton.shared.engine.rank import Rank
from baton.shared.engine.step_messages import OrderWriter, Report
from baton.shared.kv.sizing import PoolSize
from baton.shared.moe.balancer import Balancer, Move, Switch
from baton.shared.ops.interface import CacheSpec
from baton.shared.options import Balancing
from baton.shared.parallel.followers import Followers


class Executor:
    def __init__(
        self,
        own: Rank,
        size: PoolSize,
        caches: Sequence[CacheSpec],
        followers: Followers | None = None,
        balancing: Balancing | None = None,
    ) -> None:
        """`caches` are those of the whole model."""
        self.own = own
        self.size = size
        self.caches = caches
        self.followers = followers
        self.layout = layout = own.model.rank_info.layout
        experts = own.model.decoder.experts
        self._loads_shape = len(experts), len(experts[0].directory.loads) if experts else 0
        self.balancer = Balancer(layout, *self._loads_shape, balancing) if layout.ep > 1 else None
        self._reported_loads: list[bytes] = []
        self._writers = [OrderWriter() for _ in range(layout.dp)]
        self._fetched = True

    def expert_loads(self) -> NDArray[np.uint32]:
        """[layers, experts]: all choices so far, modulo 2^32."""
        each = self._reported_loads or [self.own.loads()]
        loads = np.frombuffer(b"".join(each), np.uint32).reshape(len(each), *self._loads_shape)
        total: NDArray[np.uint32] = loads.sum(0, dtype=np.uint32)
        return total

    def guard(self) -> contextlib.AbstractContextManager[None]:
        return self.followers.lifeline.guard() if self.followers else contextlib.nullcontext()

    def run(self, plans: Sequence[StepPlan]) -> tuple[list[list[SequenceResult]], int]:
        """One step, with a plan for each replica. It returns when every rank has finished: each
        replica's results, and how many layers' experts changed places."""
        moves = self.balancer.moves(self._fetched) if self.balancer else []
        with self.guard():
            reports = self._step(plans, moves)
        self._fetched = all(report.fetched for report in reports)
        if self.followers:
            self._reported_loads = [report.loads for report in reports]
        if self.balancer:
            self.balancer.record(self.expert_loads())
        results = [report.results for report in reports[:: self.layout.tp]]
        return results, moves.count(Switch())

    def _step(self, plans: Sequence[StepPlan], moves: list[Move]) -> list[Report]:
        if not self.followers:
            return [self.own.step(plans[0], moves)]
        orders = [w.write(plan, moves) for w, plan in zip(self._writers, plans, strict=True)]
        for rank, channel in self.followers.steps.items():
            channel.send(orders[rank // self.layout.tp])
        own = self.own.step(plans[0], moves)
        return [own, *(channel.receive(Report) for channel in self.followers.steps.values())]
