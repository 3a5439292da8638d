"""Gemma 4's MTP model, which its publisher calls an assistant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.ops.interface import Ops

if TYPE_CHECKING:
    from baton.shared.layers.decoder import Layer


@dataclass(frozen=True)
class Assistant:
    """A narrow decoder whose layers have only queries, and read the main model's KV cache. From one
    of that model's hidden states and the token that follows it, it predicts the token after that
    and the next hidden state."""

    narrowing: SplitLinear
    rope: Rope
    layers: Sequence["Layer"]
    norm: Norm
    widening: SplitLinear
    head: SplitLinear

    def states(self, ops: Ops, tokens: Tensor) -> Tensor:
        """Takes the main model's embedding of the batch's tokens. Returns each row's next hidden
        state, and beside it the input of `logits`."""
        x = self.narrowing(ops, ops.concat(tokens, ops.hidden(self.widening.outputs)))
        context = PassContext(self.rope.angles(ops))
        for layer in self.layers:
            x = layer.transform(ops, layer.attend(ops, x, context, 1.0), context, 1.0)
        x = self.norm(ops, x)
        return ops.concat(self.widening(ops, x), x)

    def logits(self, ops: Ops) -> Tensor:
        return self.head(ops, ops.keep_outputs(ops.hidden(self.head.inputs)))
