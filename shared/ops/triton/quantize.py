"""Launches the rounding of activations and of queries."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.shared.ops.encodings.codes import STRETCH, Codes, Table
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.triton.kernels.quantize import quantize
from baton.shared.ops.triton.launch import Launcher, ceil_div, cover, parts_of, view


class Rounded(NamedTuple):
    values: Tensor
    scales: Tensor | None = None
    sums: Tensor | None = None  # of each group's values, for a matrix with offsets


def round_inputs(launch: Launcher, x: Tensor, encoding: Int8 | Codes) -> Rounded:
    if isinstance(encoding, Int8):
        rotation = encoding.group if encoding.rotated else 1
        return _rounded(launch, x, encoding.group, rotation, gain=math.sqrt(rotation))
    group = STRETCH if encoding.integer_scaling else encoding.group
    summed = encoding.group if encoding.offset else 0
    return _rounded(launch, x, group, added=8 if encoding.table is Table.IQ4 else 1, summed=summed)


def round_queries(launch: Launcher, q: Tensor, factor: float) -> Rounded:
    """Rotates and rounds queries, as `QueryPart` in csrc/int8_queries.h does."""
    width = q.shape[-1]
    rotation = width & -width
    return _rounded(launch, q, width, rotation, added=2, factor=factor / rotation)


def _rounded(
    launch: Launcher,
    x: Tensor,
    group: int,
    rotation: int = 1,
    added: Literal[1, 2, 8] = 1,
    gain: float = 1.0,
    factor: float = 1.0,
    summed: int = 0,
) -> Rounded:
    *leading, width = x.shape
    groups, columns = ceil_div(width, group), cover(group)
    out = Rounded(
        launch.new(*x.shape, dtype=torch.int8),
        launch.new(*leading, groups),
        launch.new(*leading, width // summed, dtype=torch.int32) if summed else None,
    )
    items, together = math.prod(leading) * groups, max(1, 1024 // columns)
    launch(
        quantize,
        (ceil_div(items, together),),
        *(view(x), *map(view, out), items),
        PARTS=parts_of(x),
        WIDTH=width,
        GROUP=group,
        ROTATION=rotation,
        ADDED=added,
        DIVISOR=float(np.float32(127) * np.float32(gain)),
        FACTOR=factor,
        SUMMED=summed,
        R=together,
        C=columns,
        num_warps=4 if columns <= 4096 else 16,
    )
    return out
