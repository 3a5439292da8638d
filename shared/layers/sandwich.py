"""Gemma 4's block, which has a norm after each part as well as before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.decoder import FeedForward, Layer
from baton.shared.layers.embedding import Embedding
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.moe import MoE
from baton.shared.layers.norm import Norm
from baton.shared.ops.interface import GELU, Matrices, Ops


@dataclass(frozen=True)
class LayerEmbeddings:
    """Gives each layer its own embedding of the token, mixed with a projection of the main one.
    The result has all the layers' embeddings side by side."""

    table: Embedding
    projection: SplitLinear
    norm: Norm
    width: int  # for one layer
    mean: Tensor  # scales the sum of the embedding and the projection

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        projected = self.projection(ops, x, self.projection.inputs**-0.5)
        normed = self.norm(ops, projected.unflatten(1, (-1, self.width))).flatten(1)
        return ops.add(normed, self.table(ops, self.width**0.5), self.mean)


@dataclass(frozen=True)
class EmbeddingGate:
    """Lets the residual stream take from a layer's own embedding."""

    columns: range  # of the context's `token_inputs`
    gate: Matrices
    projection: Matrices
    norm: Norm

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> Tensor:
        gated = ops.gate(ops.linear(x, self.gate), context.token_input(self.columns), GELU)
        return self.norm(ops, ops.linear(gated, self.projection))


@dataclass(frozen=True)
class ExpertsBeside:
    """Experts that work beside the MLP. The output of each has a norm of its own."""

    moe: MoE
    mlp_output_norm: Norm
    output_norm: Norm

    def __call__(self, ops: Ops, x: Tensor, mlp_output: Tensor) -> Tensor:
        own = self.output_norm(ops, self.moe(ops, x))
        return ops.add(self.mlp_output_norm(ops, mlp_output), own)


@dataclass(frozen=True)
class SandwichLayer(Layer):
    attention_output_norm: Norm
    output_norm: Norm
    factor: Tensor  # of the residual stream, at the block's end
    experts: ExpertsBeside | None
    embedding_gate: EmbeddingGate | None

    @property
    def feed_forwards(self) -> Sequence[FeedForward]:
        return [self.feed_forward, self.experts.moe] if self.experts else [self.feed_forward]

    def attend(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
        heads = self.attention(ops, self.attention_norm(ops, x), context)
        y = self.attention.output.from_shards(ops, heads)
        return ops.add(x, self.attention_output_norm(ops, y))

    def transform(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
        y = self.feed_forward(ops, self.feed_forward_norm(ops, x))
        y = self.output_norm(ops, self.experts(ops, x, y) if self.experts else y)
        if self.embedding_gate:
            x = ops.add(x, y)
            y = self.embedding_gate(ops, x, context)
        return ops.add(x, y, self.factor)
