"""The rows of an int8 cache, with the bytes that csrc/int8_pages.h gives them.

A row has its parts (`CacheSpec.parts`), then two scales in bf16, and then any padding. Each part
passes through a Hadamard transform before it is rounded, to spread its outliers.
"""

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.ops.hadamard import hadamard
from baton.shared.ops.interface import SCALE_BYTES, CacheSpec


def encode(x: Tensor, spec: CacheSpec) -> Tensor:
    """Rounds floats, [..., a whole row's width], to the bytes that an int8 cache stores."""
    if not spec.holds_keys:
        return x.bfloat16().contiguous().view(torch.int8)
    values, scales = [], x.new_zeros(*x.shape[:-1], 2, dtype=torch.bfloat16)
    for number, part in enumerate(torch.split(x.float(), spec.parts, dim=-1)):
        rotated = hadamard(part, _rotation(part))
        least = rotated.abs().amax(-1).clamp(2.0**-60, 2.0**100) / 127
        scales[..., number] = scale = (least.view(torch.int32) + 0xFFFF & -0x10000).view(
            torch.float32
        )
        values.append((rotated * (1 / scale[..., None])).round().to(torch.int8))
    row = torch.cat((*values, scales.view(torch.int8)), dim=-1)
    return functional.pad(row, (0, spec.rate * spec.stored_width(torch.int8) - row.shape[-1]))


def decode(rows: Tensor, spec: CacheSpec) -> Tensor:
    """Converts the result of `encode` back to floats."""
    if not spec.holds_keys:
        return rows.contiguous().view(torch.bfloat16).float()
    *parts, words = torch.split(
        rows[..., : sum(spec.parts) + SCALE_BYTES], [*spec.parts, SCALE_BYTES], dim=-1
    )
    scales = words.clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
    floats = (
        hadamard(part * scales[..., number, None], _rotation(part)) / _rotation(part)
        for number, part in enumerate(parts)
    )
    return torch.cat(list(floats), dim=-1)


def _rotation(part: Tensor) -> int:
    return part.shape[-1] & -part.shape[-1]
