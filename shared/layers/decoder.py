"""The pre-norm decoder that every family is a variation of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.assistant import Assistant
from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.compressed import CompressedAttention
from baton.shared.layers.context import PassContext
from baton.shared.layers.delta_net import GatedDeltaNet
from baton.shared.layers.embedding import Embedding
from baton.shared.layers.latent import LatentAttention
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.mlp import MLP
from baton.shared.layers.moe import Experts, MoE
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import CacheSpec, Ops, StateSpec

Attention = GroupedAttention | LatentAttention | CompressedAttention | GatedDeltaNet
FeedForward = MLP | MoE  # called as (ops, x, scale, residual), for residual + scale * f(x)
Function = Callable[[Ops, Tensor], Tensor]


@dataclass(frozen=True)
class Multipliers:
    """Constant factors that some families, such as Granite, apply."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    logit_cap: float = 0.0  # If it is set, a tanh holds the logits within it.


@dataclass(frozen=True)
class Layer:
    """One transformer block."""

    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    @property
    def feed_forwards(self) -> Sequence[FeedForward]:
        return [self.feed_forward]

    def attend(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
        """Adds the attention's output to the residual stream x."""
        heads = self.attention(ops, self.attention_norm(ops, x), context)
        return self.attention.output.from_shards(ops, heads, scale, x)

    def transform(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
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
    norm: Function

    def merged(self, ops: Ops, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Returns the layer's input, from the embedded tokens and the hidden states."""
        both = self.token_norm(ops, tokens), self.hidden_norm(ops, hidden)
        return self.merge(ops, ops.concat(*both))


@dataclass(frozen=True)
class Decoder:
    """One rank's part of a model. Its methods that take only `ops` are forward passes."""

    embedding: Embedding
    rope: Rope
    layers: Sequence[Layer]
    norm: Function  # from the residual stream to the head's input
    head: SplitLinear
    multipliers: Multipliers = Multipliers()
    mtp: MtpLayer | None = None
    assistant: Assistant | None = None
    block_size: int = 16  # the KV cache's, unless --block-size is given
    token_inputs: Function | None = None  # from the embedded tokens to those of `PassContext`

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
        """The first recurrent layer's state, whose shape all the others share."""
        layers = (layer.attention for layer in self.layers)
        return next((each.state for each in layers if isinstance(each, GatedDeltaNet)), None)

    @property
    def feed_forwards(self) -> list[FeedForward]:
        return [block for layer in self.all_layers for block in layer.feed_forwards]

    @property
    def experts(self) -> list[Experts]:
        """The experts of each layer that has them."""
        return [block.experts for block in self.feed_forwards if isinstance(block, MoE)]

    @property
    def expert_layers(self) -> list[int]:
        """The number of the layer that each of `experts` is in. The MTP layer comes last."""
        layers = enumerate(self.all_layers)
        return [n for n, each in layers for block in each.feed_forwards if isinstance(block, MoE)]

    def logits(self, ops: Ops) -> Tensor:
        """Runs the whole model, and returns the logits of the batch's output rows."""
        return self._head(ops, self.norm(ops, self._residual(ops, outputs_only=True)))

    def hidden(self, ops: Ops) -> Tensor:
        """Returns the hidden states of all rows, as the MTP layer takes them."""
        return self.norm(ops, self._residual(ops, outputs_only=False))

    def logits_of_hidden(self, ops: Ops) -> Tensor:
        """Returns the logits of the output rows, from the batch's `hidden` states."""
        return self._head(ops, ops.keep_outputs(ops.hidden(self.head.inputs)))

    def draft_hidden(self, ops: Ops) -> Tensor:
        """Runs the MTP layer, and returns its hidden states for the output rows. Each of the
        batch's tokens is the one that follows its row's `hidden` state."""
        assert self.mtp is not None
        return self.mtp.norm(ops, self._draft_residual(ops, self.head.inputs))

    def draft_logits(self, ops: Ops) -> Tensor:
        """Returns the logits of the output rows, from the MTP layer's hidden states."""
        return self.logits_of_hidden(ops)

    def assistant_states(self, ops: Ops) -> Tensor:
        """Runs the assistant, and returns what `Assistant.states` does."""
        assert self.assistant is not None
        return self.assistant.states(ops, self._embed(ops))

    def _embed(self, ops: Ops) -> Tensor:
        return self.embedding(ops, self.multipliers.embedding)

    def _residual(self, ops: Ops, outputs_only: bool) -> Tensor:
        x = self._embed(ops)
        inputs = self.token_inputs(ops, x) if self.token_inputs else None
        return self._through(ops, self.layers, self._widened(ops, x), inputs, outputs_only)

    def _widened(self, ops: Ops, x: Tensor) -> Tensor:
        """Returns the first layer's input, from the embedded tokens."""
        return x

    def _draft_residual(self, ops: Ops, width: int) -> Tensor:
        assert self.mtp is not None
        x = self.mtp.merged(ops, self._embed(ops), ops.hidden(width))
        return self._through(ops, [self.mtp.layer], x, None, outputs_only=True)

    def _through(
        self,
        ops: Ops,
        layers: Sequence[Layer],
        x: Tensor,
        token_inputs: Tensor | None,
        outputs_only: bool,
    ) -> Tensor:
        context = PassContext(self.rope.angles(ops), token_inputs=token_inputs)
        for layer in layers:
            x = layer.attend(ops, x, context, self.multipliers.residual)
            # Once the last layer has stored their keys, the other rows are no longer needed.
            if outputs_only and layer is layers[-1]:
                x = ops.keep_outputs(x)
                if token_inputs is not None:
                    context.token_inputs = ops.keep_outputs(token_inputs)
            x = layer.transform(ops, x, context, self.multipliers.residual)
        return x

    def _head(self, ops: Ops, hidden: Tensor) -> Tensor:
        logits = self.head(ops, hidden, self.multipliers.logits)
        if self.multipliers.logit_cap:
            ops.soft_cap(logits, self.multipliers.logit_cap)
        return logits
