"""Grouped-query attention."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.ops.interface import CacheSpec, Ops


@dataclass(frozen=True)
class GroupedAttention:
    """This rank's heads of a grouped-query attention layer."""

    qkv: JoinedLinear
    output: SplitLinear
    heads: int  # on this rank
    cache: CacheSpec
    scale: float
    head_norms: tuple[Norm, Norm] | None = None  # for queries and for keys

    @property
    def caches(self) -> list[CacheSpec]:
        return [self.cache]

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor) -> Tensor:
        """Returns the heads' results side by side. The caller applies `output`."""
        sizes = [self.heads, self.cache.heads, self.cache.heads]
        q, k, v = self.qkv(ops, x).unflatten(1, (sum(sizes), -1)).split(sizes, dim=1)
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        ops.rotate(q, angles)
        ops.rotate(k, angles)
        return ops.attention(q, k, v, self.cache, self.scale).flatten(1)
