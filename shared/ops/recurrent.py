"""The operands of a gated delta net, and the layout of its state."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

STRIP = 32  # columns of a state's matrix that lie together in memory


@dataclass(frozen=True)
class DeltaNetShape:
    """One key head, with the `ratio` value heads that share it.

    Its state is fp32. It has the last `taps` - 1 inputs of the convolution's channels, the oldest
    first. The value heads' matrices follow, in strips: [columns / STRIP, key_dim, STRIP].
    """

    key_dim: int
    value_dim: int
    ratio: int
    taps: int

    @property
    def columns(self) -> int:
        return self.ratio * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution has the query's channels, then the key's, and then the values'."""
        return 2 * self.key_dim + self.columns

    @property
    def history_size(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def state_size(self) -> int:
        return self.history_size + self.key_dim * self.columns


class DeltaNetInputs(NamedTuple):
    """A layer's projections, each as [rows, key heads, width]."""

    q: Tensor
    k: Tensor
    v: Tensor
    strengths: Tensor  # for each value head, the logit of how far a value replaces the old one
    times: Tensor  # for each value head, how much time passes, before a bias and a softplus


class DeltaNetWeights(NamedTuple):
    taps: Tensor  # [key heads, taps, channels]
    rates: Tensor  # [value heads]: the logarithm of the decay in a unit of time
    time_biases: Tensor  # [value heads]
