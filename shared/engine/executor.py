"""Runs an engine's steps on all of a worker's ranks."""

import contextlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.shared.engine.plan import SequenceResult, StepPlan
from baton.shared.engine.rank import Rank
from baton.shared.engine.step_messages import StepEncoder, StepReply
from baton.shared.kv.layout import MemoryLayout
from baton.shared.kv.pool import Trim
from baton.shared.kv.sizing import PoolSize
from baton.shared.layers.decoder import Decoder
from baton.shared.moe.balancer import Balancer, RebalanceAction, SwitchExperts
from baton.shared.ops.batch import Batch
from baton.shared.options import Balancing
from baton.shared.parallel.communicators import StoreServer
from baton.shared.parallel.followers import Followers


class Executor:
    """Sends each step to the followers, runs it on rank 0, and gathers the results. It also drives
    the balancing of experts."""

    def __init__(
        self,
        driver: Rank,
        size: PoolSize,
        whole: Decoder,
        followers: Followers | None = None,
        balancing: Balancing | None = None,
        store: StoreServer | None = None,
    ) -> None:
        """`driver` is rank 0, which runs in this process. `whole` has the whole model's shapes."""
        self.driver = driver
        self.size = size
        self.memory = MemoryLayout(whole.caches, whole.state, driver.model.precision.cache_dtype)
        self.followers = followers
        self.layout = layout = driver.model.rank_info.layout
        experts = driver.model.decoder.experts
        self._loads_shape = len(experts), len(experts[0].expert_map.loads) if experts else 0
        self.balancer = Balancer(layout, *self._loads_shape, balancing) if layout.ep > 1 else None
        self._reported_loads: list[bytes] = []
        self._encoders = [StepEncoder() for _ in range(layout.dp)]
        self._fetched = True
        self._store = store
        self._closed = False
        if followers:
            followers.lost.add_done_callback(lambda _: driver.abort())

    def expert_loads(self) -> NDArray[np.uint32]:
        """Returns how often each expert has been chosen so far: [layers, experts], modulo 2^32."""
        each = self._reported_loads or [self.driver.loads()]
        loads = np.frombuffer(b"".join(each), np.uint32).reshape(len(each), *self._loads_shape)
        total: NDArray[np.uint32] = loads.sum(0, dtype=np.uint32)
        return total

    def guard(self) -> contextlib.AbstractContextManager[None]:
        """Wraps work with other ranks, so that losing one of them raises `RankLostError`."""
        return self.followers.heartbeat.guard() if self.followers else contextlib.nullcontext()

    def run(self, plans: Sequence[StepPlan]) -> tuple[list[list[SequenceResult]], int]:
        """Runs one step, with a plan for each replica, and waits until every rank has finished.

        Returns each replica's results, and the number of layers whose experts were moved.
        """
        if self._closed:
            raise RuntimeError("the executor is closed")
        actions = self.balancer.actions(self._fetched) if self.balancer else []
        if any(plan.batch.reports_experts for plan in plans):
            for plan in plans:
                plan.batch.reports_experts = True
        with self.guard():
            replies = self._step(plans, actions)
        self._fetched = all(reply.fetched for reply in replies)
        if self.followers:
            self._reported_loads = [reply.loads for reply in replies]
        if self.balancer:
            self.balancer.record(self.expert_loads())
        results = [reply.results for reply in replies[:: self.layout.tp]]
        return results, actions.count(SwitchExperts())

    def trim(self, trims: Sequence[Trim]) -> None:
        """Carries out each replica's trim on all its ranks, between two steps."""
        with self.guard():
            self._step([StepPlan(Batch(self.size.block_size), trim=trim) for trim in trims], [])

    def note_new_weights(self) -> None:
        self._fetched = True
        if self.balancer:
            self.balancer.restart()

    def close(self) -> None:
        """Ends the other ranks and frees this one's resources. No step may be running."""
        self._closed = True
        if self.followers:
            self.followers.close()
        self.driver.close()
        if self._store:
            self._store.close()

    def _step(self, plans: Sequence[StepPlan], actions: list[RebalanceAction]) -> list[StepReply]:
        if not self.followers:
            return [self.driver.step(plans[0], actions)]
        requests = [
            encoder.encode(plan, actions)
            for encoder, plan in zip(self._encoders, plans, strict=True)
        ]
        for rank, channel in self.followers.steps.items():
            channel.send(requests[rank // self.layout.tp])
        own = self.driver.step(plans[0], actions)
        return [own, *(channel.receive(StepReply) for channel in self.followers.steps.values())]
