"""Grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.layers.norm import Norm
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
    widths: list[int]  # of its three parts
    output: SplitLinear
    heads: int  # on this rank
    cache: CacheSpec
    scale: float
    # Each of these is empty, or has a norm for the queries and one for the keys.
    head_norms: Sequence[Norm] = ()
    norms_across_heads: Sequence[NormAcrossHeads] = ()
    gated: bool = False  # whether each query is followed by gates for its head's result

    @property
    def caches(self) -> list[CacheSpec]:
        return [self.cache]

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> Tensor:
        """Returns the heads' results side by side. The caller applies `output`."""
        q, k, v = self.qkv(ops, x).split(self.widths, dim=1)
        if self.norms_across_heads:
            q, k = self.norms_across_heads[0](ops, q), self.norms_across_heads[1](ops, k)
        dim = self.cache.width // 2
        k, v = (each.unflatten(1, (-1, dim)) for each in (k, v))
        q, gates = q.unflatten(1, (self.heads, -1)).tensor_split([dim], dim=2)
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        for each in (q, k):
            ops.rotate(each[..., : context.angles.shape[1]], context.angles)
        heads = ops.attention(q, k, v, self.cache, self.scale)
        return (ops.sigmoid_gate(gates, heads) if self.gated else heads).flatten(1)
