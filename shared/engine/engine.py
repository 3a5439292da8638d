"""The engine: schedule, run, commit.

All bookkeeping happens on the event loop, so it needs no lock. Only a plan's arithmetic leaves the
loop, for a thread that releases the GIL.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from baton.shared.engine.metrics import Metrics
from baton.shared.engine.runner import Policy, Runner
from baton.shared.engine.scheduler import Scheduler
from baton.shared.engine.sequence import Sequence
from baton.shared.kv.pool import BlockPool, BlockTable
from baton.shared.kv.sizing import Footprint, size_pool
from baton.shared.kv.store import KVStore, token_bytes
from baton.shared.kv.wire import Fingerprint
from baton.shared.layers.rope import context_length
from baton.shared.machine import total_memory
from baton.shared.models.loader import ModelPlan
from baton.shared.options import CacheOptions, StepLimits

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        plan: ModelPlan,
        cache: CacheOptions,
        limits: StepLimits,
        metrics: Metrics,
        policy: Policy,
    ) -> None:
        size = size_pool(cache, _footprint(plan))
        slots = size.num_blocks * size.block_size
        self.model = model = plan.load()
        self.metrics = metrics
        self.max_model_len = size.max_model_len
        self.store = KVStore(model.backend, model.decoder.caches, slots, model.precision.dtype)
        self.fingerprint = Fingerprint(model.digest, str(model.precision), self.store.format)
        pool = BlockPool(
            size.num_blocks,
            size.block_size,
            size.idle_limit,
            lookahead=int(bool(model.decoder.mtp)),
        )
        self.runner = Runner(model, self.store, limits.tokens, policy)
        draft_depth = self.runner.drafter.depth if self.runner.drafter else 0
        self.scheduler = Scheduler(pool, limits, metrics, draft_depth if model.decoder.mtp else 0)
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "step")
        metrics.describe_cache(
            {
                "block_size": size.block_size,
                "num_gpu_blocks": size.num_blocks,
                "enable_prefix_caching": cache.prefix_caching,
                "gpu_memory_utilization": cache.memory_fraction,
            }
        )
        log.info(
            "KV pool: %d blocks of %d tokens, up to %.2f GB",
            *(size.num_blocks, size.block_size, slots * self.store.token_bytes / 1e9),
        )

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if not await self.step():
                await self._changed.wait()

    async def step(self) -> bool:
        """False if there was nothing to run."""
        plan = self.scheduler.schedule()
        if plan is None:
            return False
        loop = asyncio.get_running_loop()
        results = await loop.run_in_executor(self._thread, self.runner.run, plan)
        self.scheduler.commit(plan, results)
        return True

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        self._changed.set()

    def resume(self, sequence: Sequence, computed: int) -> None:
        self.scheduler.resume(sequence, computed)
        self._changed.set()

    def abort(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._changed.set()

    def release(self, table: BlockTable) -> None:
        """Ends a role's own hold on blocks, which a queued request may be waiting for."""
        table.release()
        self._changed.set()


def _footprint(plan: ModelPlan) -> Footprint:
    on_cpu = plan.backend.device.type == "cpu"
    return Footprint(
        memory=total_memory() if on_cpu else torch.cuda.mem_get_info()[1],
        on_cpu=on_cpu,
        weight_bytes=plan.weight_bytes,
        token_bytes=token_bytes(plan.outline.caches, plan.precision.dtype),
        context=context_length(plan.config),
        block_size=plan.outline.block_size,
    )
