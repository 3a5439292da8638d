"""Quantises rows to int8, as csrc/quantize.h does."""

import torch
from torch import Tensor


def quantize(rows: Tensor, group: int, rotated: bool = True) -> tuple[Tensor, Tensor]:
    """Returns the rows' int8 values, and a scale for each `group` of them."""
    x, distance = rows.float(), 1
    while rotated and distance < group:
        a, b = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack((a + b, a - b), dim=-2).flatten(-3)
        distance *= 2
    x = x.unflatten(-1, (-1, group))
    largest = x.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    values = (x / largest * 127).round().to(torch.int8)
    return values.flatten(-2), largest.squeeze(-1) / (127 * distance**0.5)


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    """Multiplies the values by their scales. The result is still rotated, which changes no dot
    product as long as both sides are."""
    groups: Tensor = values.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None]).flatten(-2)
