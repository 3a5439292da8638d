"""DeepSeek's multi-head latent attention, and V3.2's indexer that makes it sparse."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.ops.interface import CacheSpec, Matrices, Ops

# From a layer's input and its queries' latent, gives the positions to attend to, as [rows, picks].
Selector = Callable[[Ops, Tensor, Tensor, PassContext], Tensor]


def last_selection(ops: Ops, x: Tensor, query_latent: Tensor, context: PassContext) -> Tensor:
    """The `Selector` of a layer that has no indexer of its own."""
    assert context.selection is not None
    return context.selection


@dataclass(frozen=True)
class KeySelector:
    """V3.2's indexer, which picks the positions that each token attends to. This class has its
    projections, and the batch's `indexers` decide how the scoring is batched."""

    queries: Matrices
    key: Matrices
    key_norm: Norm
    head_weights: Matrices
    cache: CacheSpec
    picks: int
    interleaved: bool

    def __call__(self, ops: Ops, x: Tensor, query_latent: Tensor, context: PassContext) -> Tensor:
        """Stores the rows' index keys, and returns the chosen positions as [rows, picks]."""
        heads, width = self.head_weights.format.outputs, self.cache.width
        q = ops.linear(query_latent, self.queries).unflatten(1, (heads, width))
        k = self.key_norm(ops, ops.linear(x, self.key))
        for each in (q, k[:, None]):  # Unlike MLA's, this RoPE is on the first dimensions.
            ops.rotate(each[..., : context.angles.shape[1]], context.angles, self.interleaved)
        ops.store(k, self.cache)
        weights = ops.linear(x, self.head_weights, (heads * width) ** -0.5)
        context.selection = ops.select_keys(q, weights, self.cache, self.picks)
        return context.selection


@dataclass(frozen=True)
class LatentAttention:
    """This rank's heads of a multi-head latent attention (MLA) layer.

    It always computes the absorbed form. The expanded form rounds differently, so using it for
    prompts would make a token depend on whether prefill or decode computed it.
    """

    query_down: tuple[Matrices, Norm] | None
    query_up: Matrices
    key_down: Matrices
    key_norm: Norm
    absorb: Matrices  # for each head, W_K transposed: from a query to the latent's space
    values_up: Matrices  # for each head, W_V
    output: SplitLinear
    heads: int  # on this rank
    cache: CacheSpec
    scale: float
    interleaved: bool
    selector: Selector | None = None

    @property
    def caches(self) -> list[CacheSpec]:
        if isinstance(self.selector, KeySelector):
            return [self.cache, self.selector.cache]
        return [self.cache]

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> Tensor:
        """Returns the heads' results side by side. The caller applies `output`."""
        nope, rank = self.absorb.format.inputs, self.absorb.format.outputs
        query_latent = x
        if self.query_down:
            down, norm = self.query_down
            query_latent = norm(ops, ops.linear(x, down))
        q = ops.linear(query_latent, self.query_up).unflatten(1, (self.heads, -1))
        k = ops.linear(x, self.key_down)
        ops.rotate(q[..., nope:], context.angles, self.interleaved)
        ops.rotate(k[:, None, rank:], context.angles, self.interleaved)
        ops.store(ops.concat(self.key_norm(ops, k[:, :rank]), k[:, rank:]), self.cache)
        q = ops.concat(ops.linear(q[..., :nope], self.absorb), q[..., nope:])
        selection = self.selector(ops, x, query_latent, context) if self.selector else None
        latents = ops.latent_attention(q, self.cache, rank, self.scale, selection)
        return ops.linear(latents, self.values_up).flatten(1)
