"""DeepSeek-V4's attention. All heads read one key, which is also the value. A token sees a short
window of such keys, and before that one key for each group of tokens."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import CacheSpec, Matrices, Ops


def _rotate(ops: Ops, x: Tensor, context: PassContext, rope: Rope) -> None:
    """Applies RoPE to the last dimensions of [rows, heads, width]."""
    angles = context.angles_of(ops, rope)
    ops.rotate(x[..., -angles.shape[1] :], angles, interleaved=True)


@dataclass(frozen=True)
class Compressor:
    """Pools each group of tokens into one key. Until a group is complete, its tokens' projections
    wait in a windowed cache."""

    projections: JoinedLinear  # a token's values, and then the logits of their weights
    biases: Tensor  # of those logits, for each place in a group
    norm: Norm
    rope: Rope  # It turns a key by the position of its group's first token.
    pending: CacheSpec
    cache: CacheSpec

    @property
    def width(self) -> int:
        return self.cache.width * self.cache.rate

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> None:
        ops.store(self.projections(ops, x), self.pending)
        key = self.norm(ops, ops.pool_groups(self.pending, self.biases, self.width))
        _rotate(ops, key[:, None], context, self.rope)
        ops.store(key, self.cache)


@dataclass(frozen=True)
class GroupSelector:
    """The indexer, which picks the groups that each token attends to."""

    compressor: Compressor
    queries: Matrices
    head_weights: Matrices
    picks: int

    def __call__(
        self, ops: Ops, x: Tensor, query_latent: Tensor, context: PassContext, rope: Rope
    ) -> Tensor:
        heads, width = self.head_weights.format.outputs, self.compressor.width
        self.compressor(ops, x, context)
        q = ops.linear(query_latent, self.queries).unflatten(1, (heads, width))
        _rotate(ops, q, context, rope)
        weights = ops.linear(x, self.head_weights, (heads * width) ** -0.5)
        return ops.select_keys(q, weights, self.compressor.cache, self.picks)


@dataclass(frozen=True)
class CompressedAttention:
    """This rank's heads of one layer. They are whole groups of the output projection."""

    query_down: Matrices
    query_norm: Norm
    query_up: Matrices
    head_norm: Norm
    key: Matrices
    key_norm: Norm
    sinks: Tensor
    output_down: Matrices  # for each group of heads
    output: SplitLinear
    heads: int  # on this rank
    groups: int  # on this rank
    cache: CacheSpec  # of the window
    rope: Rope
    rope_back: Rope  # A value carries its key's rotation, so the result is turned back.
    compressor: Compressor | None
    selector: GroupSelector | None

    @property
    def caches(self) -> list[CacheSpec]:
        compressors = self.compressor, self.selector and self.selector.compressor
        return [
            self.cache,
            *(c for each in compressors if each for c in (each.pending, each.cache)),
        ]

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> Tensor:
        """Returns the groups' results side by side. The caller applies `output`."""
        width, far, selection = self.cache.width, None, None
        latent = self.query_norm(ops, ops.linear(x, self.query_down))
        q = self.head_norm(ops, ops.linear(latent, self.query_up).unflatten(1, (self.heads, width)))
        k = self.key_norm(ops, ops.linear(x, self.key))
        for each in (q, k[:, None]):
            _rotate(ops, each, context, self.rope)
        ops.store(k, self.cache)
        if self.compressor:
            self.compressor(ops, x, context)
            far = self.compressor.cache
        if self.selector:
            selection = self.selector(ops, x, latent, context, self.rope)
        heads = ops.latent_attention(q, far, width, width**-0.5, selection, self.cache, self.sinks)
        _rotate(ops, heads, context, self.rope_back)
        grouped = heads.flatten(1).unflatten(1, (self.groups, -1))
        return ops.linear(grouped, self.output_down).flatten(1)
