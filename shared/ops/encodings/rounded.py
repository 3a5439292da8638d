"""The codes that Baton computes itself, from floats and without calibration."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.shared.ops.encodings.base import Parts
from baton.shared.ops.encodings.codes import STRETCH, Codes, Factor

GROUP = 32
_TINY = 1e-30  # stands in for a divisor of zero
# How far past the first or the last level a group's extremes may lie, in steps between levels. On
# normally distributed weights, four times as many margins would lower the error by under 2%.
_MARGINS = -0.4, -0.1, 0.2, 0.5, 0.8
# The search sees a group as integers up to this. Its sums are then exact in fp32, so they are the
# same in any order and on any processor.
_GRID = 1024
# Each row is a slope and an intercept that take those integers to levels.
CANDIDATES = torch.tensor(
    [((15 + low + high) / _GRID, -low) for low, high in itertools.product(_MARGINS, repeat=2)]
)

Fit = Callable[[Tensor], tuple[Tensor, Tensor]]


def fit_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and the offset with which 16 levels come closest to each group. Every
    candidate assigns the levels, and least squares then fits a line to them. csrc/fit_groups.cpp
    gives the same bits faster."""
    low = groups.amin(-1)
    unit = ((groups.amax(-1) - low) / _GRID).clamp_min(_TINY)
    x = ((groups - low[..., None]) / unit[..., None]).round()
    total = x.sum(-1)
    best, scale, levels = (torch.full_like(low, -1) for _ in range(3))
    for slope, intercept in CANDIDATES:
        codes = (x * slope + intercept).clamp(0, 15).round()
        sums = codes.sum(-1)
        covariance = GROUP * (codes * x).sum(-1) - sums * total
        fitted = covariance / (GROUP * (codes * codes).sum(-1) - sums * sums).clamp_min(1)
        better = fitted * covariance > best
        best = torch.where(better, fitted * covariance, best)
        scale, levels = torch.where(better, fitted, scale), torch.where(better, sums, levels)
    return scale * unit, low + (total - scale * levels) / GROUP * unit


@dataclass(frozen=True)
class FittedInt4(Codes):
    """Codes of 4 bits with a fitted scale and offset for each group, in 4.625 bits a weight. Scales
    and offsets are bytes, with a bf16 factor for each stretch."""

    bits: int = 4
    group: int = GROUP
    scale: tuple[Factor, ...] = Factor(torch.bfloat16, STRETCH), Factor(torch.uint8, GROUP)
    offset: tuple[Factor, ...] = Factor(torch.bfloat16, STRETCH), Factor(torch.int8, GROUP)

    def encode(self, matrix: Tensor, fit: Fit = fit_groups) -> Parts:
        groups = matrix.float().reshape(len(matrix), -1, GROUP)
        best_scale, best_offset = fit(groups)
        *scales, scale = _as_bytes(best_scale, torch.uint8)
        # The middle of the levels stays where it was, although the scale has been rounded.
        *offsets, offset = _as_bytes(best_offset + (best_scale - scale) * 7.5, torch.int8)
        codes = (groups - offset[..., None]).div_(scale.clamp_min(_TINY)[..., None])
        return [codes.clamp_(0, 15).round_().to(torch.uint8).flatten(1), *scales, *offsets]


@dataclass(frozen=True)
class RoundedInt8(Codes):
    """Codes of 8 bits with a scale for each group. Unlike `Int8` they are not rotated, so their
    rows can be looked up as embeddings."""

    bits: int = 8
    group: int = GROUP
    scale: tuple[Factor, ...] = (Factor(torch.bfloat16, GROUP),)

    def encode(self, matrix: Tensor) -> Parts:
        groups = matrix.float().reshape(len(matrix), -1, GROUP)
        scale = _unit(groups, 127)
        codes = (groups / scale.float()[..., None]).round_().add_(128)
        return [codes.to(torch.uint8).flatten(1), scale]


def _unit(values: Tensor, limit: int) -> Tensor:
    """Returns a bf16 by which each row of values can be divided without passing `limit`."""
    least = values.abs().amax(-1).clamp_min(_TINY) / limit
    return (least * (1 + 2**-8)).bfloat16()  # The factor makes up for rounding down.


def _as_bytes(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds a value for each group. Returns the units, the bytes, and their products."""
    count, each = values.shape[1], STRETCH // GROUP
    units = _unit(pad(values, (0, -count % each)).unflatten(1, (-1, each)), torch.iinfo(dtype).max)
    by_group = units.float().repeat_interleave(each, 1)[:, :count]
    rounded = (values / by_group).round()
    return units, rounded.to(dtype), rounded * by_group
