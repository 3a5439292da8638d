"""What the layers of one forward pass share, besides the residual stream."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class PassContext:
    """It is made anew for each forward pass."""

    angles: Tensor  # RoPE's cosines and sines at the batch's positions
    selection: Tensor | None = None  # the positions that the latest indexer picked
