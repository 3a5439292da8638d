"""The pre-norm decoder that every family is a variation of."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.context import PassContext
from baton.shared.layers.delta_net import GatedDeltaNet
from baton.shared.layers.latent import LatentAttention
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.mlp import MLP
from baton.shared.layers.moe import Experts, MoE
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import CacheSpec, Matrices, Ops, StateSpec

Attention = GroupedAttention | LatentAttention | GatedDeltaNet
FeedForward = MLP | MoE  # called as (ops, x, scale, residual), for residual + scale * f(x)


@dataclass(frozen=True)
class Multipliers:
    """Constant factors that some families, such as Granite, apply."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class Layer:
    """One transformer block."""

    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def attend(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
        """Adds the attention's output to the residual stream x."""
        heads = self.attention(ops, self.attention_norm(ops, x), context)
        return self.attention.output.from_shards(ops, heads, scale, x)

    def transform(self, ops: Ops, x: Tensor, scale: float) -> Tensor:
        """Adds the feed-forward layer's output to the residual stream x."""
        return self.feed_forward(ops, self.feed_forward_norm(ops, x), scale, x)


@dataclass(frozen=True)
class MtpLayer:
    """The multi-token prediction layer. From a hidden state and the token that follows it, it
    predicts the token after that."""

    token_norm: Norm
    hidden_norm: Norm
    merge: SplitLinear
    layer: Layer
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    """One rank's part of a model. Its methods that take only `ops` are forward passes."""

    embedding: Tensor | Matrices  # this rank's shard of the columns, or the whole as a matrix
    rope: Rope
    layers: Sequence[Layer]
    norm: Norm
    head: SplitLinear
    multipliers: Multipliers = Multipliers()
    mtp: MtpLayer | None = None
    block_size: int = 16  # the KV cache's, unless --block-size is given

    @property
    def vocabulary(self) -> int:
        return self.head.outputs

    @property
    def all_layers(self) -> Sequence[Layer]:
        return [*self.layers, self.mtp.layer] if self.mtp else self.layers

    @property
    def caches(self) -> list[CacheSpec]:
        return [cache for layer in self.all_layers for cache in layer.attention.caches]

    @property
    def state(self) -> StateSpec | None:
        """The first recurrent layer's, which describes them all."""
        layers = (layer.attention for layer in self.layers)
        return next((each.state for each in layers if isinstance(each, GatedDeltaNet)), None)

    @property
    def experts(self) -> list[Experts]:
        """The experts of each layer that has them."""
        blocks = (layer.feed_forward for layer in self.all_layers)
        return [block.experts for block in blocks if isinstance(block, MoE)]

    def logits(self, ops: Ops) -> Tensor:
        """Runs the whole model, and returns the logits of the batch's output rows."""
        return self._head(ops, self.hidden(ops, outputs_only=True))

    def hidden(self, ops: Ops, outputs_only: bool = False) -> Tensor:
        """Returns the final hidden states of all rows, or only of the output rows."""
        return self.norm(ops, self._through(ops, self.layers, self._embed(ops), outputs_only))

    def logits_of_hidden(self, ops: Ops) -> Tensor:
        """Returns the logits of the output rows, from the batch's `hidden` states."""
        return self._head(ops, ops.keep_outputs(ops.hidden(self.head.inputs)))

    def draft_hidden(self, ops: Ops) -> Tensor:
        """Runs the MTP layer, and returns its hidden states for the output rows. Each of the
        batch's tokens is the one that follows its row's `hidden` state."""
        assert self.mtp is not None
        tokens = self.mtp.token_norm(ops, self._embed(ops))
        hidden = self.mtp.hidden_norm(ops, ops.hidden(self.head.inputs))
        x = self.mtp.merge(ops, ops.concat(tokens, hidden))
        return self.mtp.norm(ops, self._through(ops, [self.mtp.layer], x, outputs_only=True))

    def _embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding, self.multipliers.embedding)
        if isinstance(self.embedding, Matrices):
            return x
        return ops.comm.gather_columns(x, self.head.group, self.head.inputs)

    def _through(self, ops: Ops, layers: Sequence[Layer], x: Tensor, outputs_only: bool) -> Tensor:
        context = PassContext(self.rope.angles(ops))
        for layer in layers:
            x = layer.attend(ops, x, context, self.multipliers.residual)
            # Once the last layer has stored their keys, the other rows are no longer needed.
            if outputs_only and layer is layers[-1]:
                x = ops.keep_outputs(x)
            x = layer.transform(ops, x, self.multipliers.residual)
        return x

    def _head(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.head(ops, hidden, self.multipliers.logits)
