"""How a model is divided among ranks: tensor, data and expert parallelism. Loads no torch."""

import math
from dataclasses import dataclass

from baton.shared.errors import SetupError


@dataclass(frozen=True)
class RankGroup:
    """A group of ranks that divide some work, as the member at `index` sees it."""

    ranks: range = range(1)
    index: int = 0

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        """This member's rank within the whole worker."""
        return self.ranks[self.index]

    def shard(self, total: int) -> range:
        """Returns this member's range of `total` items."""
        return self.shards(total)[self.index]

    def shards(self, total: int) -> list[range]:
        """Returns every member's range of `total` items. Ranges may be uneven or empty. Mirrors
        `Shard` in csrc/mailbox.h."""
        return [
            range(total * i // self.size, total * (i + 1) // self.size) for i in range(self.size)
        ]

    def kv_heads(self, total: int) -> range:
        """Returns this member's KV heads. If members outnumber heads, neighbours hold the same
        one."""
        first = self.shard(total).start
        return range(first, first + max(1, total // self.size))


@dataclass(frozen=True)
class ParallelLayout:
    """The sizes of a worker's parallelism.

    There are `dp` replicas of attention, each over `tp` consecutive ranks. The experts are spread
    over all ranks, in `ep` expert groups. Such a group is `etp` consecutive ranks, each of which
    holds a slice of all the group's experts.
    """

    tp: int = 1
    dp: int = 1
    etp: int = 1
    redundant: int = 0  # slots for extra copies of experts, in each layer

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def ep(self) -> int:
        """The number of expert groups."""
        return self.ranks // self.etp

    def __str__(self) -> str:
        """Returns the flags that ask for this layout."""
        flags = f"-tp {self.tp} -dp {self.dp}"
        if self.etp != self.ranks:
            flags += " --enable-expert-parallel"
        if self.etp not in (1, self.ranks):
            flags += f" --additional-config.expert_tensor_parallel_size={self.etp}"
        if self.redundant:
            flags += f" --eplb-config.num_redundant_experts={self.redundant}"
        return flags


@dataclass(frozen=True)
class RankInfo:
    """One rank of a layout, and the groups that it belongs to."""

    layout: ParallelLayout = ParallelLayout()
    rank: int = 0

    def _group(self, size: int, stride: int = 1) -> RankGroup:
        index = self.rank // stride % size
        first = self.rank - index * stride
        return RankGroup(range(first, first + size * stride, stride), index)

    @property
    def world(self) -> RankGroup:
        """All ranks of the worker."""
        return self._group(self.layout.ranks)

    @property
    def tp_group(self) -> RankGroup:
        """The ranks of this rank's replica."""
        return self._group(self.layout.tp)

    @property
    def dp_group(self) -> RankGroup:
        """One rank of each replica: those with the same index in their `tp_group` as this one."""
        return self._group(self.layout.dp, stride=self.layout.tp)

    @property
    def etp_group(self) -> RankGroup:
        """This rank's expert group: the ranks that hold slices of the same experts."""
        return self._group(self.layout.etp)

    @property
    def ep_rank(self) -> int:
        """The index of this rank's expert group."""
        return self.rank // self.layout.etp


@dataclass(frozen=True)
class Dimensions:
    """The sizes of a model that limit how it can be divided among ranks."""

    heads: int
    kv_heads: tuple[int, ...]  # of each kind of layer
    experts: int  # 0 in a dense model
    dense_width: int  # the fewest outputs of a matrix that a replica divides
    expert_width: int  # the same for an expert


def check_layout(layout: ParallelLayout, model: Dimensions) -> None:
    """Raises a `SetupError` that suggests another layout, if this one does not fit the model."""
    if problem := _problem(layout, model):
        raise SetupError(f"{problem}. The nearest layout that works is {nearest(layout, model)}.")


def nearest(wanted: ParallelLayout, model: Dimensions) -> ParallelLayout:
    """Returns the working layout that is closest to `wanted`. It tries to keep the number of
    replicas first, then the number of ranks, and then `etp`."""

    def distance(layout: ParallelLayout) -> tuple[float, ...]:
        # A single expert group means that no expert parallelism was asked for, so keep `ep` small.
        slicing = layout.ep if wanted.ep == 1 else abs(math.log(layout.etp / wanted.etp))
        replicas = abs(layout.dp - wanted.dp)
        spare = abs(layout.redundant - wanted.redundant)
        return replicas, abs(layout.ranks - wanted.ranks), slicing, spare, layout.ranks

    candidates = (
        ParallelLayout(tp, dp, etp, redundant)
        for tp in _divisors(model.heads)
        for dp in {wanted.dp, 1}
        for etp in _divisors(tp * dp)
        for redundant in _spare_slots(wanted.redundant, model.experts, tp * dp // etp)
    )
    return min((each for each in candidates if not _problem(each, model)), key=distance)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _spare_slots(wanted: int, experts: int, groups: int) -> list[int]:
    """Returns the numbers of redundant experts to try: 0 and, if some are wanted, the nearest
    numbers that divide evenly among the groups."""
    below = min(wanted - (experts + wanted) % groups, experts * (groups - 1))
    return [0, max(0, below), below + groups] if wanted else [0]


def _problem(layout: ParallelLayout, model: Dimensions) -> str | None:
    """Returns why the layout does not fit the model, or None if it does."""
    tp, etp, slots = layout.tp, layout.etp, model.experts + layout.redundant
    if model.heads % tp:
        return f"{tp} ranks cannot divide the model's {model.heads} attention heads"
    for kv_heads in model.kv_heads:
        if kv_heads % tp and tp % kv_heads:
            return f"{tp} ranks can neither divide nor share the model's {kv_heads} KV heads"
    if tp > model.dense_width:
        return f"{tp} ranks cannot divide a matrix of {model.dense_width} outputs"
    if layout.ranks % etp:
        return f"expert_tensor_parallel_size {etp} does not divide the {layout.ranks} ranks"
    if not model.experts:
        return "The model has no experts to spread" if layout.ep > 1 or slots else None
    if etp > model.expert_width:
        return f"{etp} ranks cannot divide an expert of {model.expert_width} outputs"
    experts = f"{model.experts} experts"
    experts += f" and {layout.redundant} redundant ones" if layout.redundant else ""
    if slots % layout.ep:
        return f"{experts} do not divide evenly among {layout.ep} expert groups"
    if slots // layout.ep > model.experts:
        return f"With {experts}, an expert group would hold one twice"
    return None
