"""DeepSeek-V4's hyper-connections: a decoder with several residual streams, side by side."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.decoder import Decoder, Function, Layer, MtpLayer
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.moe import MoE
from baton.shared.layers.norm import Norm
from baton.shared.ops.interface import Matrices, Ops, StreamRule


@dataclass(frozen=True)
class HyperConnection:
    """Decides from the streams how a block reads them, and how they go on after it."""

    norm: Norm
    logits: Matrices
    scales: Tensor
    biases: Tensor
    rule: StreamRule

    def read(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a block's input, and all the connection's weights."""
        logits = ops.linear(self.norm(ops, x), self.logits)
        weights = ops.stream_weights(logits, self.scales, self.biases, self.rule)
        return ops.combine(self._apart(x), weights[:, : self.rule.streams], 1.0, None), weights

    def around(self, ops: Ops, x: Tensor, norm: Norm, block: Function) -> Tensor:
        mixed, weights = self.read(ops, x)
        return ops.mix_streams(self._apart(x), block(ops, norm(ops, mixed)), weights).flatten(1)

    def _apart(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self.rule.streams, -1))


@dataclass(frozen=True)
class StreamHead:
    """Joins the streams into the head's input."""

    connection: HyperConnection
    norm: Norm

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.norm(ops, self.connection.read(ops, x)[0])


@dataclass(frozen=True)
class StreamLayer(Layer):
    feed_forward: MoE
    attention_connection: HyperConnection
    feed_forward_connection: HyperConnection
    fixed_experts: range | None  # the columns of `token_inputs` that have them

    def attend(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
        def block(ops: Ops, x: Tensor) -> Tensor:
            return self.attention.output.from_shards(ops, self.attention(ops, x, context))

        return self.attention_connection.around(ops, x, self.attention_norm, block)

    def transform(self, ops: Ops, x: Tensor, context: PassContext, scale: float) -> Tensor:
        fixed = context.token_input(self.fixed_experts) if self.fixed_experts else None
        block = functools.partial(self.feed_forward, fixed=fixed)
        return self.feed_forward_connection.around(ops, x, self.feed_forward_norm, block)


@dataclass(frozen=True)
class StreamMtpLayer(MtpLayer):
    """An MTP layer that projects each stream with `merge`, and adds a projection of the token.
    Without a `token_projection`, `merge` has both matrices side by side, as in other families."""

    token_projection: SplitLinear | None

    def merged(self, ops: Ops, tokens: Tensor, hidden: Tensor) -> Tensor:
        token = self.token_norm(ops, tokens)
        streams = (self.hidden_norm(ops, each) for each in hidden.split(self.merge.outputs, dim=1))
        if self.token_projection:
            token = self.token_projection(ops, token)
            merged = (self.merge(ops, each, 1.0, token) for each in streams)
        else:
            merged = (self.merge(ops, ops.concat(token, each)) for each in streams)
        return functools.reduce(ops.concat, merged)


@dataclass(frozen=True)
class StreamDecoder(Decoder):
    """A decoder with several residual streams. The MTP layer takes the streams themselves as its
    hidden states."""

    streams: int = 1

    def hidden(self, ops: Ops) -> Tensor:
        return self._residual(ops, outputs_only=False)

    def logits_of_hidden(self, ops: Ops) -> Tensor:
        return self._logits_after(ops, self.norm)

    def draft_hidden(self, ops: Ops) -> Tensor:
        return self._draft_residual(ops, self.streams * self.head.inputs)

    def draft_logits(self, ops: Ops) -> Tensor:
        assert self.mtp is not None
        return self._logits_after(ops, self.mtp.norm)

    def _logits_after(self, ops: Ops, norm: Function) -> Tensor:
        streams = ops.keep_outputs(ops.hidden(self.streams * self.head.inputs))
        return self._head(ops, norm(ops, streams))

    def _widened(self, ops: Ops, x: Tensor) -> Tensor:
        return functools.reduce(ops.concat, [x] * self.streams)
