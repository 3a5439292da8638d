"""How a worker's ranks get ready: alone, as the leader, or as a follower."""

import logging
import threading
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from baton.shared.engine.executor import Executor
from baton.shared.engine.rank import Rank
from baton.shared.engine.runner import RolePolicy
from baton.shared.engine.step_messages import Order, OrderReader
from baton.shared.errors import SetupError
from baton.shared.kv.sizing import Footprint, PoolSize, size_pool
from baton.shared.kv.spread import serve_share
from baton.shared.kv.store import token_bytes
from baton.shared.layers.rope import context_length
from baton.shared.machine import total_memory, usable_cores
from baton.shared.models.loader import Model, ModelPlan
from baton.shared.options import CacheOptions, ModelOptions, ParallelOptions, Speculation
from baton.shared.parallel.followers import Followers, Leader
from baton.shared.parallel.layout import RankInfo
from baton.shared.parallel.network import ALONE, Wiring, connect, open_store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankOptions:
    """The leader's flags hold for all ranks."""

    model: ModelOptions
    parallel: ParallelOptions
    speculation: Speculation | None
    max_rows: int


@dataclass(frozen=True)
class Brief:
    options: RankOptions
    wiring: Wiring
    store: tuple[str, int] | None  # torch.distributed's, if it is needed


def start_alone(
    plan: ModelPlan, cache: CacheOptions, max_rows: int, policy: RolePolicy
) -> Executor:
    size = size_pool(cache, footprint(plan))
    return Executor(Rank(plan.load(), size.slots, max_rows, policy, ALONE), size, plan.whole.caches)


def lead(
    plan: ModelPlan,
    options: RankOptions,
    cache: CacheOptions,
    policy: RolePolicy,
    followers: Followers,
) -> Executor:
    """Mirrors `follow`. `plan` is the leader's own, made before it knew the ranks' places."""
    parallel, channels = options.parallel, followers.steps.values()
    shared_memory = parallel.shared_memory and plan.backend.shares_memory
    wiring = Wiring(followers.sites, shared_memory, bool(parallel.balancing), parallel.exchange)
    store = open_store(followers.launcher.host) if wiring.needs_torch else None
    brief = Brief(options, wiring, (store.host, store.port) if store else None)
    with followers.lifeline.guard():
        followers.tell(brief)
        share = _Share(brief, 0, followers.launcher.gpu)
        footprints = [share.footprint, *(each.receive(Footprint) for each in channels)]
        size = min((size_pool(cache, each) for each in footprints), key=lambda s: s.num_blocks)
        followers.tell(size)
        model = share.load()
        for rank, channel in followers.steps.items():
            if (theirs := channel.receive(str)) != _identity(model):
                raise SetupError(
                    f"Rank {rank} has {theirs}, but rank 0 has {_identity(model)}. All ranks "
                    "need the same checkpoint and the same --kernels."
                )
        followers.tell(None)
        own = share.join(model, size, policy)
        for channel in channels:  # After this, nobody needs the store.
            channel.receive(type(None))
    log.info("%d ranks are ready, with %s", parallel.layout.ranks, _links(wiring))
    return Executor(own, size, plan.whole.caches, followers, parallel.balancing)


def follow(leader: Leader, brief: Brief, rank: int, gpu: int, policy: RolePolicy) -> NoReturn:
    channel, share = leader.steps, _Share(brief, rank, gpu)
    channel.send(share.footprint)
    size = channel.receive(PoolSize)
    model = share.load()
    channel.send(_identity(model))
    channel.receive(type(None))
    own = share.join(model, size, policy)
    threading.Thread(target=serve_share, args=(own.store, leader), daemon=True).start()
    channel.send(None)
    reader = OrderReader()
    while True:
        order = channel.receive(Order)
        channel.send(own.step(reader.read(order), order.moves))


class _Share:
    """The steps that every rank takes."""

    def __init__(self, brief: Brief, rank: int, gpu: int) -> None:
        options, wiring = brief.options, brief.wiring
        if options.model.device == "cuda":
            _take_gpu(gpu)
        neighbours = [wiring.sites[number] for number in wiring.neighbours(rank)]
        rivals = sum(bool(site.cores & wiring.sites[rank].cores) for site in neighbours)
        threads = options.model.threads or max(1, usable_cores() // rivals)
        self._brief = brief
        self._may_spin = threads * rivals <= usable_cores()
        rank_info = RankInfo(options.parallel.layout, rank)
        self._plan = ModelPlan(replace(options.model, threads=threads), rank_info)
        self.footprint = footprint(self._plan, len(neighbours))

    def load(self) -> Model:
        return self._plan.load(movable_experts=self._brief.wiring.background)

    def join(self, model: Model, size: PoolSize, policy: RolePolicy) -> Rank:
        brief = self._brief
        network = connect(
            model.rank_info, brief.wiring, brief.store, model.backend.device, self._may_spin
        )
        return Rank(model, size.slots, brief.options.max_rows, policy, network)


def footprint(plan: ModelPlan, ranks_on_host: int = 1) -> Footprint:
    on_cpu = plan.backend.device.type == "cpu"
    return Footprint(
        memory=total_memory() if on_cpu else torch.cuda.mem_get_info()[1],
        on_cpu=on_cpu,
        weight_bytes=plan.weight_bytes,
        token_bytes=token_bytes(plan.outline.caches, plan.precision.dtype),
        context=context_length(plan.config),
        block_size=plan.outline.block_size,
        sharers=ranks_on_host if on_cpu else 1,
    )


def _take_gpu(number: int) -> None:
    if number >= (count := torch.cuda.device_count()):
        raise SetupError(f"Each rank needs a GPU of its own, but this host has {count}.")
    torch.cuda.set_device(number)


def _identity(model: Model) -> str:
    return f"weights {model.digest} on the {model.backend.name} kernels"


def _links(wiring: Wiring) -> str:
    hosts = len({site.host for site in wiring.sites})
    if wiring.is_piped(range(len(wiring.sites))):
        return "shared memory between them"
    return f"torch.distributed between them on {hosts} host{'s' * (hosts > 1)}"
