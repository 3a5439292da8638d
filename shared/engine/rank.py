"""One process's part of a worker: its weights, its KV storage and its work in each step."""

from collections.abc import Sequence

import torch

from baton.shared.engine.plan import ScheduledSequence, StepPlan
from baton.shared.engine.runner import RolePolicy, Runner
from baton.shared.engine.step_messages import StepReply
from baton.shared.kv.layout import MemoryLayout
from baton.shared.kv.pool import Trim
from baton.shared.kv.sizing import PoolSize
from baton.shared.kv.store import KVStore
from baton.shared.models.loader import Model
from baton.shared.moe.balancer import RebalanceAction
from baton.shared.moe.mover import ExpertMover
from baton.shared.ops.interface import Cache, CacheSpec
from baton.shared.parallel.communicators import Communicators


class Rank:
    """One rank's model, KV store and runner. All ranks of a replica get the same logits, so each
    samples for itself, and no tokens need to be broadcast. The first rank's drafts count."""

    def __init__(
        self,
        model: Model,
        size: PoolSize,
        max_rows: int,
        policy: RolePolicy,
        communicators: Communicators,
    ) -> None:
        self._max_rows, self._policy, self._communicators = max_rows, policy, communicators
        self.memory = MemoryLayout(
            model.decoder.caches, model.decoder.state, model.precision.cache_dtype
        )
        rows = size.slots, size.states * self.memory.state_rows(size.block_size)
        self.stores = [
            KVStore(model.backend, each.caches, count, each.dtype)
            for each, count in zip(self.memory.stores, rows, strict=False)
        ]
        self.store = self.stores[0]
        self._mover: ExpertMover | None = None
        self._use(model, {spec: c for each in self.stores for spec, c in each.caches.items()})

    @property
    def moves_experts(self) -> bool:
        return self._mover is not None

    def switch(self, model: Model) -> None:
        """Goes on with other weights of the same shapes, between two steps."""
        new, loads = model.decoder, self._loads
        memory = MemoryLayout(new.caches, new.state, self.memory.dtype)
        specs = ([s for store in m.stores for s in store.caches] for m in (memory, self.memory))
        self._use(model, {spec: self.caches[old] for spec, old in zip(*specs, strict=True)})
        self.memory = memory
        for counts, so_far in zip(self._loads, loads, strict=True):
            counts.copy_(so_far)

    def _use(self, model: Model, caches: dict[CacheSpec, Cache]) -> None:
        self.runner = Runner(model, caches, self._max_rows, self._policy, self._communicators)
        self.model, self.caches, experts = model, caches, model.decoder.experts
        if self._mover:
            self._mover.close()
        if background := self._communicators.background:
            self._mover = ExpertMover(experts, background, model.backend.torch_threads)
        self._loads = [each.expert_map.loads for each in experts]

    def loads(self) -> bytes:
        """Returns how often this rank's rows have chosen each expert: [layers, experts] in
        uint32."""
        return torch.stack(self._loads).cpu().numpy().tobytes() if self._loads else b""

    def step(self, plan: StepPlan, actions: Sequence[RebalanceAction]) -> StepReply:
        """Carries out the balancer's `actions`, and then runs the plan."""
        for action in actions:
            assert self._mover is not None
            self._mover.apply(action)
        if plan.trim:
            self._trim(plan.trim, plan.batch.block_size)
            return StepReply([], b"", True)
        for scheduled in plan.sequences:
            if scheduled.copied_block is not None:
                self._copy_partial_block(scheduled, scheduled.copied_block)
        results = self.runner.run(plan)
        return StepReply(
            results=results if self.model.rank_info.tp_group.index == 0 else [],
            loads=self.loads() if self.model.rank_info.layout.ranks > 1 else b"",
            fetched=self._mover is None or self._mover.fetched,
        )

    def _copy_partial_block(self, scheduled: ScheduledSequence, source: int) -> None:
        index, filled = divmod(scheduled.start, size := scheduled.block_size)
        self.store.copy(source * size, scheduled.blocks[index] * size, filled)
        if window := scheduled.window:
            assert window.copied_block is not None
            target = window.blocks[index - window.first]
            self.stores[1].copy(window.copied_block * size, target * size, filled)

    def _trim(self, trim: Trim, block_size: int) -> None:
        store = self.stores[trim.of_states]
        size = self.memory.state_rows(block_size) if trim.of_states else block_size
        for source, target in trim.moves:
            store.copy(source * size, target * size, size)
        for start, end in trim.emptied:
            store.empty(start * size, end * size)

    def abort(self) -> None:
        """Makes a step that waits for another rank raise. Any thread may call it."""
        self.model.backend.abort_collectives(self._communicators)

    def close(self) -> None:
        """Frees the rank's threads and its links to the others. No step may run afterwards."""
        self._communicators.abort_torch()
        if self._mover:
            self._mover.close()
        self._communicators.close()
        self.model.backend.close()
