"""The gated delta net, which is a recurrent layer in attention's place."""

from dataclasses import dataclass

from torch import Tensor

from baton.shared.layers.context import PassContext
from baton.shared.layers.linear import JoinedLinear, SplitLinear
from baton.shared.layers.norm import Norm
from baton.shared.ops.interface import CacheSpec, Ops, StateSpec
from baton.shared.ops.recurrent import DeltaNetInputs, DeltaNetShape, DeltaNetWeights


@dataclass(frozen=True)
class GatedDeltaNet:
    """This rank's key heads of a layer, with their value heads."""

    qkvz: JoinedLinear  # queries, keys, values and the output's gates
    controls: JoinedLinear  # strengths and times
    weights: DeltaNetWeights
    norm: Norm
    output: SplitLinear
    shape: DeltaNetShape
    state: StateSpec

    @property
    def caches(self) -> list[CacheSpec]:
        return []

    def __call__(self, ops: Ops, x: Tensor, context: PassContext) -> Tensor:
        """Returns the heads' results side by side. The caller applies `output`."""
        shape = self.shape
        q, k, v, z = self._split(self.qkvz(ops, x), [shape.key_dim] * 2 + [shape.columns] * 2)
        inputs = DeltaNetInputs(q, k, v, *self._split(self.controls(ops, x), [shape.ratio] * 2))
        values = ops.delta_net(inputs, self.weights, self.state).flatten(1)
        normed = self.norm(ops, values.unflatten(1, (-1, shape.value_dim))).flatten(1)
        return ops.gate(z, normed.unflatten(1, (-1, shape.columns))).flatten(1)

    def _split(self, y: Tensor, widths: list[int]) -> list[Tensor]:
        """Returns a projection's parts, each as [rows, key heads, width]."""
        heads = self.state.cache.heads
        return [each.unflatten(1, (heads, -1)) for each in y.split([heads * w for w in widths], 1)]
