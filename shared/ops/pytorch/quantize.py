"""Rows to int8, as in csrc/quantize.h."""

import torch
from torch import Tensor


def quantize(rows: Tensor, group: int, rotated: bool = True) -> tuple[Tensor, Tensor]:
    """The int8 values of the rows, and a scale for each group of them."""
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
    """Still rotated, which changes no dot product."""
    groups: Tensor = values.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None]).flatten(-2)
