"""Launches the rounding of activations and of queries."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.shared.ops.encodings.codes import STRETCH, Codes, Table
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.triton.kernels import rowwise
from baton.shared.ops.triton.kernels.quantize import quantize
from baton.shared.ops.triton.launch import CELLS, Launcher, ceil_div, cover, parts_of, view


class Rounded(NamedTuple):
    values: Tensor
    scales: Tensor | None = None
    sums: Tensor | None = None  # of each group's values, for a matrix with offsets


@dataclass(frozen=True)
class Rounding:
    """A group's scale is its largest magnitude after the rotation, over `divisor`, times `factor`.

    `added` is how many products a CPU may add up in 16 bits. From 2 on, that magnitude covers the
    sums of neighbours too, and at 8 also half of each sum of eight magnitudes.
    """

    group: int
    rotation: int = 1
    added: int = 1
    divisor: float = 127.0
    factor: float = 1.0
    summed: int = 0  # If it is set, each run of so many rounded values is added up.


def round_inputs(launch: Launcher, x: Tensor, encoding: Int8 | Codes) -> Rounded:
    if isinstance(encoding, Int8):
        rotation = encoding.group if encoding.rotated else 1
        divisor = float(np.float32(127) * np.float32(math.sqrt(rotation)))
        return _rounded(launch, x, Rounding(encoding.group, rotation, divisor=divisor))
    group = STRETCH if encoding.integer_scaling else encoding.group
    added = 8 if encoding.table is Table.IQ4 else 1
    summed = encoding.group if encoding.offset else 0
    return _rounded(launch, x, Rounding(group, added=added, summed=summed))


def round_queries(launch: Launcher, q: Tensor, factor: float) -> Rounded:
    """Rotates and rounds queries, as `QueryPart` in csrc/int8_queries.h does."""
    width = q.shape[-1]
    rotation = width & -width
    return _rounded(launch, q, Rounding(width, rotation, added=2, factor=factor / rotation))


def round_to_bf16(launch: Launcher, x: Tensor) -> Rounded:
    out = launch.new(*x.shape, dtype=torch.bfloat16)
    if not launch.add_rounding(x, 1, values=out):
        launch.tiled(rowwise.take_rows, x, view(x), None, view(out), SCALE=1.0)
    return Rounded(out)


def _rounded(launch: Launcher, x: Tensor, rounding: Rounding) -> Rounded:
    (*leading, width), group, summed = x.shape, rounding.group, rounding.summed
    groups, columns = ceil_div(width, group), cover(group)
    out = Rounded(
        launch.new(*x.shape, dtype=torch.int8),
        launch.new(*leading, groups),
        launch.new(*leading, width // summed, dtype=torch.int32) if summed else None,
    )
    if launch.add_rounding(x, group, **out._asdict(), ROUNDING=rounding):
        return out
    items, together = math.prod(leading) * groups, max(1, CELLS // columns)
    launch(
        quantize,
        (ceil_div(items, together),),
        *(view(x), *map(view, out), items),
        PARTS=parts_of(x),
        WIDTH=width,
        ROUNDING=rounding,
        R=together,
        C=columns,
        num_warps=4 if columns <= 4096 else 16,
    )
    return out
