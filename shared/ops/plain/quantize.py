"""Rows to int8, as in csrc/quantize.h."""

import torch
from torch import Tensor


def quantize(rows: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """The int8 values of the rotated rows, and a scale for each row."""
    x, distance = rows.float(), 1
    while distance < rotation:
        a, b = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack((a + b, a - b), dim=-2).flatten(-3)
        distance *= 2
    largest = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    return (x / largest * 127).round().to(torch.int8), largest / (127 * rotation**0.5)
