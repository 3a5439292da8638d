"""The pre-norm decoder that every family is a variation of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.norm import RMSNorm
from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import CacheSpec, Matrices, Ops

# (ops, x, scale, residual) -> residual + scale * f(x)
FeedForward = Callable[[Ops, Tensor, float, Tensor], Tensor]


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class Layer:
    attention_norm: RMSNorm
    attention: GroupedAttention
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward

    def attend(self, ops: Ops, x: Tensor, angles: Tensor, scale: float) -> Tensor:
        heads = self.attention(ops, self.attention_norm(ops, x), angles)
        return ops.linear(heads, self.attention.output, scale, x)

    def transform(self, ops: Ops, x: Tensor, scale: float) -> Tensor:
        return self.feed_forward(ops, self.feed_forward_norm(ops, x), scale, x)


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    rope: Rope
    layers: Sequence[Layer]
    norm: RMSNorm
    head: Matrices
    multipliers: Multipliers = Multipliers()

    @property
    def vocabulary(self) -> int:
        return self.head.format.outputs

    @property
    def caches(self) -> list[CacheSpec]:
        return [cache for layer in self.layers for cache in layer.attention.caches]

    def logits(self, ops: Ops) -> Tensor:
        """For the batch's output rows."""
        x = ops.embed(self.embedding, self.multipliers.embedding)
        angles = self.rope.angles(ops)
        for layer in self.layers:
            x = layer.attend(ops, x, angles, self.multipliers.residual)
            if layer is self.layers[-1]:  # The other rows have written their last keys.
                x = ops.keep_outputs(x)
            x = layer.transform(ops, x, self.multipliers.residual)
        return ops.linear(self.norm(ops, x), self.head, self.multipliers.logits)
