"""The Hadamard transform, with the additions of `hadamard` in csrc/quantize.h."""

import torch
from torch import Tensor


def hadamard(x: Tensor, size: int) -> Tensor:
    """Transforms each `size` values of the last dimension. The result is sqrt(size) times too
    large, so transforming it again gives `size` times x."""
    for level in range(size.bit_length() - 1):
        a, b = torch.unflatten(x, -1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack((a + b, a - b), dim=-2).flatten(-3)
    return x
