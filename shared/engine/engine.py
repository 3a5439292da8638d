"""The engine: schedule, run, commit.

All bookkeeping happens on the leader's event loop, so it needs no lock. A plan's arithmetic leaves
the loop, for a thread that releases the GIL and for the other ranks.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from baton.shared.cores import CoreShare
from baton.shared.engine.disk_cache import DiskCache
from baton.shared.engine.executor import Executor
from baton.shared.engine.kv_access import KVAccess
from baton.shared.engine.metrics import Metrics
from baton.shared.engine.multi_step import MultiStep, allows_passes
from baton.shared.engine.numerics import describe_kernels
from baton.shared.engine.plan import StepPlan
from baton.shared.engine.scheduler import Scheduler
from baton.shared.engine.sequence import Sequence
from baton.shared.engine.step_thread import StepThread
from baton.shared.engine.trimmer import Trimmer
from baton.shared.engine.watchdog import StepHungError, Watchdog
from baton.shared.kv.entry_folder import EntryFolder
from baton.shared.kv.layout import MemoryLayout
from baton.shared.kv.pool import BlockHashes, BlockPool, BlockTable
from baton.shared.kv.recurrent import RecurrentPool
from baton.shared.kv.sizing import PoolSize
from baton.shared.kv.windowed import Window, WindowPool
from baton.shared.kv.wire import Fingerprint
from baton.shared.models.loader import Model
from baton.shared.ops.batch import Batch
from baton.shared.options import CacheOptions, DiskOptions, StepLimits
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")

# In choosing a replica, each sequence that it has weighs as much as this many prompt tokens.
SEQUENCE_WEIGHT = 64


class Engine:
    """The engine has a scheduler and a block pool for each replica, and steps them together."""

    def __init__(
        self, executor: Executor, cache: CacheOptions, limits: StepLimits, metrics: Metrics
    ) -> None:
        size, drafter = executor.size, executor.driver.runner.drafter
        self.executor = executor
        model = self.model
        self.metrics = metrics
        self.max_model_len = size.max_model_len
        self.kv = KVAccess(executor, self.release)
        self.kernels = describe_kernels(model)
        self.frozen = False  # No step runs while it is set.
        self.failure: ApiError | None = None
        self.cores: CoreShare | None = None  # if it shares them with other workers
        self.on_failure: set[Callable[[ApiError], None]] = set()
        mtp = bool(model.decoder.mtp)
        memory = executor.driver.memory
        pools = [_pool(size, memory, int(mtp), replica) for replica in range(executor.layout.dp)]
        spare_slots = drafter.depth if drafter and mtp else 0
        self._changed = asyncio.Event()
        wake = self._changed.set
        self.schedulers = [
            Scheduler(pool, limits, metrics, spare_slots, self.wake) for pool in pools
        ]
        self._trimmers = [Trimmer(pools, size.block_size * memory.token_bytes, wake)]
        if states := [pool.states for pool in pools if pool.states]:
            self._trimmers.append(Trimmer(states, memory.state_bytes(size.block_size), wake, True))
        self._multi_step = MultiStep(limits.passes if allows_passes(executor) else 1)
        self._later: list[Batch] = []  # of the latest plan
        self._thread = StepThread(model.backend.torch_threads)
        self._watchdog: Watchdog | None = None
        self.disk = self._disk_cache(cache.disk) if cache.disk else None
        self._describe(cache)

    @property
    def model(self) -> Model:
        return self.executor.driver.model

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.model.digest, self.model.precision.description, self.kv.format)

    def _disk_key(self) -> bytes:
        ours = self.fingerprint
        return json.dumps([ours.weights, ours.precision, ours.cache_format, self.kernels]).encode()

    def _disk_cache(self, options: DiskOptions) -> DiskCache:
        folder, key = EntryFolder(options.folder, options.size), self._disk_key()
        log.info("The prefix cache keeps up to %.3g GB in %s", options.size / 1e9, folder.path)
        return DiskCache(
            folder, key, self.schedulers[0].pool, self.kv, self.metrics, self._is_crowded
        )

    def _is_crowded(self) -> bool:
        return any(each.lacks_blocks for each in self.schedulers)

    def _describe(self, cache: CacheOptions) -> None:
        metrics, size = self.metrics, self.executor.size
        metrics.running.set_function(lambda: self.running)
        metrics.waiting.set_function(lambda: self.waiting)
        metrics.kv_usage.set_function(lambda: self.kv_usage)
        if balancer := self.executor.balancer:
            metrics.expert_imbalance.set_function(lambda: balancer.imbalance)
        metrics.describe_cache(
            {
                "block_size": size.block_size,
                "num_gpu_blocks": size.num_blocks,
                "enable_prefix_caching": cache.prefix_caching,
                "gpu_memory_utilization": cache.memory_fraction,
            }
        )
        log.info(
            "KV pool: %d blocks of %d tokens, up to %.2f GB a rank",
            size.num_blocks,
            size.block_size,
            size.slots * self.executor.driver.store.token_bytes / 1e9,
        )
        if size.states:
            memory = self.executor.driver.memory
            log.info(
                "%s: %d of %.1f MB a rank, of which the prefix cache keeps up to %d",
                "Recurrent states" if memory.recurrent else "Blocks of windowed layers",
                size.states,
                memory.state_bytes(size.block_size) / 1e6,
                size.idle_states,
            )

    @property
    def running(self) -> int:
        return sum(scheduler.running for scheduler in self.schedulers)

    @property
    def waiting(self) -> int:
        return sum(scheduler.waiting for scheduler in self.schedulers)

    @property
    def kv_usage(self) -> float:
        return sum(scheduler.pool.usage for scheduler in self.schedulers) / len(self.schedulers)

    def cached_tokens(self, hashes: BlockHashes, tokens: int) -> int:
        return max(each.pool.nearly_cached_tokens(hashes, tokens) for each in self.schedulers)

    def watch_steps(self, timeout: float) -> None:
        """Makes a step that hangs fail the engine. Such an engine cannot be closed, so this is for
        a process that can end itself."""
        alone = not self.executor.followers
        self._watchdog = Watchdog(self._thread.thread, timeout, alone, self._release_cores)

    async def run(self) -> None:
        """Runs steps until it is cancelled, or until a step fails or a rank is lost. Then it sets
        `failure`, tells `on_failure` and raises the cause."""
        try:
            await self._run_steps()
        except asyncio.CancelledError:
            if self.disk:
                await self.disk.flush()
            raise
        except Exception as error:
            self._fail(error)
            raise

    async def _run_steps(self) -> None:
        if followers := self.executor.followers:
            asyncio.wrap_future(followers.lost).add_done_callback(lambda _: self._changed.set())
        while True:
            self._changed.clear()
            if followers:
                followers.heartbeat.check()
            began = time.monotonic()
            if self.frozen or not await self.step():
                self._release_cores()
                await self._changed.wait()
            elif self.cores:
                await self.cores.after_step(time.monotonic() - began)

    async def step(self) -> bool:
        """Runs one step, and returns whether there was anything to run."""
        for trimmer in self._trimmers:
            if trims := trimmer.due():
                await self._on_thread(partial(self.executor.trim, trims), [])
        passes = 1 if self.cores and self.cores.contended else self._multi_step.passes
        plans = [scheduler.schedule(passes) for scheduler in self.schedulers]
        if not any(plan.sequences for plan in plans):
            return False
        if self.cores:
            self.cores.claim(decoding=any(plan.batch.decodes for plan in plans))
        self._later, began = plans[0].later, time.monotonic()
        results, switches = await self._on_thread(lambda: self.executor.run(plans), plans)
        self._multi_step.note(plans[0], results[0], time.monotonic() - began)
        for scheduler, plan, result in zip(self.schedulers, plans, results, strict=True):
            scheduler.commit(plan, result)
        self.metrics.expert_rebalances.inc(switches)
        return True

    def submit(self, sequence: Sequence) -> None:
        if len(self.schedulers) > 1:
            sequence.replica = min(self.schedulers, key=lambda s: _cost(s, sequence)).pool.replica
        self.schedulers[sequence.replica].add(sequence)
        self.wake()

    def resume(self, sequence: Sequence) -> None:
        self.schedulers[sequence.replica].resume(sequence)
        self.wake()

    def abort(self, sequence: Sequence) -> None:
        self.schedulers[sequence.replica].remove(sequence)
        self.wake()

    def release(self, table: BlockTable) -> None:
        """Ends a role's own hold on blocks, which a queued request may be waiting for."""
        table.release()
        self.wake()

    def wake(self) -> None:
        """Schedules again: at once if the engine is idle, and else after the pass under way."""
        self._later.clear()
        self._changed.set()

    async def after_passes(self) -> None:
        """Waits for a step that may make several passes, since it holds back their tokens."""
        if self._multi_step.passes > 1:
            await self._thread.run(lambda: None)

    def fail_requests(self, error: ApiError) -> None:
        for tell in list(self.on_failure):
            tell(error)

    def clear_prefix_cache(self) -> None:
        """Empties the prefix cache in memory, and leaves the one on disk."""
        for scheduler in self.schedulers:
            scheduler.pool.clear()

    async def switch_weights(self, switch: Callable[[], None], kernels: str) -> None:
        """Runs `switch` after any step that has begun. The engine must have no sequence."""
        await self._thread.run(switch)
        self.kernels = kernels
        self.clear_prefix_cache()
        if self.disk:
            self.disk.fingerprint = self._disk_key()

    def close(self) -> None:
        """Waits for work that has begun, then ends the other ranks and frees every thread."""
        self._thread.close()
        if self.disk:
            self.disk.close()
        self.kv.close()
        self.executor.close()

    def _on_thread(self, work: Callable[[], T], plans: list[StepPlan]) -> Awaitable[T]:
        result = self._thread.run(work)
        return self._watchdog.guard(result, plans) if self._watchdog else result

    def _release_cores(self) -> None:
        if self.cores:
            self.cores.release()

    def _fail(self, error: Exception) -> None:
        explained = isinstance(error, RankLostError | StepHungError)
        reason = str(error) if explained else f"A step raised {error!r}."
        self.failure = ApiError(f"The worker has failed. {reason}", status=503)
        self.fail_requests(self.failure)


def _pool(size: PoolSize, memory: MemoryLayout, lookahead: int, replica: int) -> BlockPool:
    blocks = size.num_blocks, size.block_size, size.idle_limit, lookahead, replica
    if not size.states:
        return BlockPool(*blocks)
    states = BlockPool(size.states, memory.state_rows(size.block_size), size.idle_states)
    if memory.recurrent:
        return RecurrentPool(*blocks, states)
    return WindowPool(*blocks, states, Window(memory.window, memory.rate))


def _cost(scheduler: Scheduler, sequence: Sequence) -> int:
    """Rates a replica for a new sequence, in prompt tokens. The lowest cost wins."""
    cached = scheduler.cached_tokens(sequence)
    return SEQUENCE_WEIGHT * (scheduler.running + scheduler.waiting) - cached
