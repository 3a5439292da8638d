"""Grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import CacheSpec, Ops
from baton.shared.parallel.layout import RankGroup


@dataclass(frozen=True)
class NormAcrossHeads:
    """A norm of the queries or the keys of all heads as one vector. Every rank gathers the whole
    vector, since partial sums of squares would round differently."""

    norm: Norm
    group: RankGroup
    width: int
    own: range  # the columns of this rank's heads

    def __call__(self, ops: Ops, shard: Tensor) -> Tensor:
        whole = self.norm(ops, ops.comm.gather_columns(shard, self.group, self.width))
        return whole[:, self.own.start : self.own.stop]


@dataclass(frozen=True)
class GroupedAttention:
    """This rank's heads of a grouped-query attention layer."""

    qkv: JoinedLinear
    # The widths of the queries, keys and values in `qkv`. Without values, the keys serve as both.
    # With queries alone, the layer reads the cache of an earlier one.
    widths: list[int]
    output: SplitLinear
    heads: int  # on this rank
    cache: CacheSpec
    scale: float
    head_norms: Sequence[Norm] = ()  # for the queries, keys and values, or the first of them
    norms_across_heads: Sequence[NormAcrossHeads] = ()  # none, or for the queries and the keys
    gated: bool = False  # whether each query is followed by gates for its head's result
    sinks: Tensor | None = None
    rope: Rope | None = None  # if it is not the model's

    @property
    def caches(self) -> list[CacheSpec]:
        return [self.cache] if len(self.widths) > 1 else []

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> Tensor:
        """Returns the heads' results side by side. The caller applies `output`."""
        parts = list(self.qkv(ops, x).split(self.widths, dim=1))
        for place, across in enumerate(self.norms_across_heads):
            parts[place] = across(ops, parts[place])
        dim = self.cache.width // 2
        q, gates = parts[0].unflatten(1, (self.heads, -1)).tensor_split([dim], dim=2)
        parts = [q, *(each.unflatten(1, (-1, dim)) for each in parts[1:])]
        if len(parts) == 2:  # The values begin as the keys, and then get a norm of their own.
            parts.append(parts[1])
        angles = context.angles_of(ops, self.rope)
        # A back end can join a rotation to the norm just before it.
        for place, part in enumerate(parts):
            if place < len(self.head_norms):
                parts[place] = self.head_norms[place](ops, part)
            if place < 2:
                ops.rotate(parts[place][..., : angles.shape[1]], angles)
        k, v = parts[1:] or (None, None)
        heads = ops.attention(parts[0], k, v, self.cache, self.scale, self.sinks)
        return (ops.sigmoid_gate(gates, heads) if self.gated else heads).flatten(1)
