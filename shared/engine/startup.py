"""Starts a worker's ranks: a single rank, the leader of several, or a follower."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from baton.shared.engine.executor import Executor
from baton.shared.engine.rank import Rank
from baton.shared.engine.runner import RolePolicy
from baton.shared.engine.staging import serve_weights
from baton.shared.engine.step_messages import StepDecoder, StepRequest
from baton.shared.errors import SetupError
from baton.shared.kv.layout import MemoryLayout
from baton.shared.kv.sharded_store import serve_shard
from baton.shared.kv.sizing import Footprint, PoolSize, size_pool
from baton.shared.machine import total_memory, usable_cores
from baton.shared.models.loader import Model, ModelPlan
from baton.shared.models.rope import context_length
from baton.shared.models.snapshot import Snapshot
from baton.shared.options import CacheOptions, ModelOptions, ParallelOptions, Speculation
from baton.shared.parallel import numa
from baton.shared.parallel.communicators import (
    SINGLE_RANK,
    Communicators,
    StoreServer,
    Topology,
    connect,
    join_store,
)
from baton.shared.parallel.followers import Followers, Leader
from baton.shared.parallel.layout import RankInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankOptions:
    """The options that every rank needs. They come from the leader's flags."""

    model: ModelOptions
    parallel: ParallelOptions
    speculation: Speculation | None
    max_rows: int


@dataclass(frozen=True)
class RankConfig:
    """The leader's first message to each follower."""

    options: RankOptions
    topology: Topology
    store: tuple[str, int] | None  # the address of the `StoreServer`, if one is needed
    snapshot: str  # where the leader's snapshot of the model is, for the ranks on its host


def start_alone(
    plan: ModelPlan, cache: CacheOptions, max_rows: int, policy: RolePolicy
) -> Executor:
    """Starts a worker of one rank."""
    size = size_pool(cache, footprint(plan))
    with contextlib.ExitStack() as on_error:
        on_error.callback(plan.backend.close)
        driver = Rank(plan.load(), size, max_rows, policy, SINGLE_RANK)
        on_error.pop_all()
    return Executor(driver, size, plan.full_decoder)


def lead(
    plan: ModelPlan,
    options: RankOptions,
    cache: CacheOptions,
    policy: RolePolicy,
    followers: Followers,
) -> Executor:
    """Starts rank 0 of a worker of several ranks, message for message in step with `follow`.

    `plan` was made before the ranks' hosts were known, so it is only consulted and never loaded.
    The executor takes over `followers`. On an error they are closed.
    """
    parallel, channels = options.parallel, followers.steps.values()
    shared_memory = parallel.shared_memory and plan.backend.shares_memory
    topology = Topology(followers.hosts, shared_memory, bool(parallel.balancing), parallel.exchange)
    with contextlib.ExitStack() as on_error, followers.starting():
        store = StoreServer(followers.launcher.host) if topology.needs_torch else None
        if store:
            on_error.callback(store.close)
        address = store.address if store else None
        config = RankConfig(options, topology, address, str(plan.snapshot.home))
        followers.broadcast(config)
        setup = RankSetup(config, 0, followers.launcher.gpu)
        on_error.callback(setup.plan.backend.close)
        footprints = [setup.footprint, *(each.receive(Footprint) for each in channels)]
        size = min(
            (size_pool(cache, each) for each in footprints), key=lambda s: (s.num_blocks, s.states)
        )
        followers.broadcast(size)
        model = setup.load(followers.heartbeat.check)
        for rank, channel in followers.steps.items():
            if (theirs := channel.receive(str)) != _identity(model):
                raise SetupError(
                    f"Rank {rank} has {theirs}, but rank 0 has {_identity(model)}. All ranks "
                    "need the same checkpoint and the same --kernels."
                )
        followers.broadcast(None)
        communicators = followers.run_unless_lost(
            lambda: setup.connect(store.client if store else None)
        )
        on_error.callback(communicators.close)
        driver = Rank(model, size, options.max_rows, policy, communicators)
        for channel in channels:
            channel.receive(type(None))
        on_error.pop_all()
    if store and model.backend.device.type == "cpu":
        store.close()  # gloo has finished with it. NCCL needs it for a group's first collective.
    log.info("%d ranks are ready, with %s", parallel.layout.ranks, _links(topology))
    return Executor(driver, size, plan.full_decoder, followers, parallel.balancing, store)


def follow(leader: Leader, setup: "RankSetup", policy: RolePolicy) -> NoReturn:
    """Starts any other rank, and then runs the steps that the leader sends."""
    channel = leader.steps
    channel.send(setup.footprint)
    size = channel.receive(PoolSize)
    model = setup.load(leader.heartbeat.check)
    channel.send(_identity(model))
    channel.receive(type(None))
    address = setup.config.store
    communicators = setup.connect(join_store(address) if address else None)
    rank = Rank(model, size, setup.config.options.max_rows, policy, communicators)
    del model  # An update of the weights must be able to free it.
    threading.Thread(target=serve_shard, args=(rank.stores, leader), daemon=True).start()
    updating = rank, setup.model_options, setup.plan.snapshot, leader
    threading.Thread(target=serve_weights, args=updating, daemon=True).start()
    channel.send(None)
    decoder = StepDecoder()
    while True:
        request = channel.receive(StepRequest)
        channel.send(rank.step(decoder.decode(request), request.actions))


class RankSetup:
    """The parts of start-up that are the same for the leader and for a follower."""

    def __init__(self, config: RankConfig, rank: int, gpu: int, own_snapshot: bool = False) -> None:
        options, topology = config.options, config.topology
        if options.model.device == "cuda":
            _take_gpu(gpu)
        neighbours = [topology.hosts[number] for number in topology.neighbours(rank)]
        placed = [host.cores for host in neighbours]
        chosen = options.parallel.numa_nodes
        if chosen or (options.parallel.numa_bind and options.model.device == "cpu"):
            placed = numa.place(placed, chosen)
        own = placed[topology.neighbours(rank).index(rank)]
        cores = usable_cores() * len(own) // len(topology.hosts[rank].cores)  # A quota is shared.
        numa.bind(own)
        # The ranks that may run on this one's cores, itself included, divide them.
        rivals = sum(bool(theirs & own) for theirs in placed)
        threads = options.model.threads or max(1, cores // rivals)
        self.config = config
        self._may_spin = threads * rivals <= cores
        rank_info = RankInfo(options.parallel.layout, rank)
        snapshot = None if own_snapshot else Snapshot.at(Path(config.snapshot))
        self.model_options = replace(options.model, threads=threads)
        self.plan = ModelPlan(self.model_options, rank_info, snapshot)
        self.footprint = footprint(self.plan, len(neighbours))

    def load(self, check: Callable[[], None]) -> Model:
        return self.plan.load(movable_experts=self.config.topology.background, check=check)

    def connect(self, store: dist.TCPStore | None) -> Communicators:
        config, plan = self.config, self.plan
        return connect(plan.rank_info, config.topology, store, plan.backend.device, self._may_spin)


def footprint(plan: ModelPlan, ranks_on_host: int = 1) -> Footprint:
    """Returns the figures from which a rank's KV pool is sized."""
    on_cpu = plan.backend.device.type == "cpu"
    decoder = plan.local_decoder
    memory = MemoryLayout(decoder.caches, decoder.state, plan.precision.cache_dtype)
    return Footprint(
        memory=total_memory() if on_cpu else torch.cuda.mem_get_info()[1],
        on_cpu=on_cpu,
        weight_bytes=plan.weight_bytes,
        token_bytes=memory.token_bytes,
        context=context_length(plan.config),
        block_size=math.lcm(decoder.block_size, memory.rate),
        sharers=ranks_on_host if on_cpu else 1,
        state_bytes=memory.state_bytes(1),
        window=memory.window,
        rate=memory.rate,
    )


def _take_gpu(number: int) -> None:
    if number >= (count := torch.cuda.device_count()):
        raise SetupError(f"Each rank needs a GPU of its own, but this host has {count}.")
    torch.cuda.set_device(number)


def _identity(model: Model) -> str:
    """Describes what all ranks must have in common to compute the same bits."""
    return f"weights {model.digest} on the {model.backend.name} kernels"


def _links(topology: Topology) -> str:
    hosts = len({host.identity for host in topology.hosts})
    if topology.uses_shared_memory(range(len(topology.hosts))):
        return "shared memory between them"
    return f"torch.distributed between them on {hosts} host{'s' * (hosts > 1)}"
