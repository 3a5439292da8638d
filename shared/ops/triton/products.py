"""Launches products with matrices, and chooses their tiles. No tile changes a bit of a result."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.interface import SILU, Activation, Matrices, MatrixFormat
from baton.shared.ops.triton.kernels import rowwise
from baton.shared.ops.triton.kernels.matmul import matmul
from baton.shared.ops.triton.kernels.routing import sort_choices
from baton.shared.ops.triton.launch import Launcher, Result, ceil_div, cover, parts_of, view
from baton.shared.ops.triton.packing import code_layout
from baton.shared.ops.triton.quantize import Rounded, round_inputs, round_to_bf16

_BF16 = Floats(torch.bfloat16)
_CACHED = 24 << 20  # bytes: the half of an H100's L2 cache that a multiprocessor is near
_FEW = 16  # products


class Tile(NamedTuple):
    products: int
    rows: int  # of the matrix
    inputs: int  # in one step
    warps: int
    stages: int  # of the loads' pipeline
    groups: int = 1  # of integers, in one turn of the loop
    flipped: bool = False  # whether the products are the left operand


def tile_for(form: MatrixFormat, products: int) -> Tile:
    """Returns the tile for about so many products with each matrix. Few products are bound by
    memory, and so get many programs with deep pipelines. In bf16, every tile is large enough for
    the same instruction of the tensor cores, because another could round differently."""
    encoding, size = form.encoding, 0 if products <= _FEW else 1 if products <= 96 else 2
    if isinstance(encoding, Codes):
        most = 32 if encoding.integer_scaling else 64  # Integer scaling keeps two sets of sums.
        return Tile(most, 64, 32, 4, 4) if size else Tile(_FEW, 64, 32, 4, 3, groups=2)
    if isinstance(encoding, Int8):
        step = min(cover(encoding.group, 32), 256)
        few = Tile(_FEW, 32, step, 2, 4, groups=256 // step)
        many = Tile(128, 64, step, 8, 2 if step > 128 else 4, flipped=True)
        return (few, Tile(64, 64, step, 4, 3), many)[size]
    if encoding == _BF16:
        many = Tile(128, 128, 64, 8, 3, flipped=True)
        return (Tile(_FEW, 64, 128, 4, 4), Tile(64, 64, 64, 4, 4), many)[size]
    if size == 2:
        return Tile(64, 64, 16, 4, 3)
    # A router's few sums are long chains, so each gets a thread of its own.
    return Tile(4, 4, 128, 1, 4) if form.rows <= 512 else Tile(_FEW, 16, 32, 4, 6)


def _ahead(data: Tensor, matrices: int) -> int:
    """Returns how many bytes of each row of a matrix to fetch early."""
    size = data.shape[2] * data.itemsize
    return size if size % 16 == 0 and matrices * size * data.shape[1] <= _CACHED else 0


def function_of(activation: Activation) -> tuple[float, ...] | None:
    return None if activation == SILU else tuple(map(float, activation))


class Tiling(NamedTuple):
    """The operands of `matmul` that say which products a program has."""

    tiles: int
    products: Tensor | None = None
    matrices: Tensor | None = None


class Products:
    """The products of one pass."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._last_matrices: Tensor | None = None
        self._sorted: tuple[Tensor, tuple[int, int], Tiling] | None = None

    def multiply(
        self,
        x: Tensor,
        weights: Matrices,
        out: Tensor,
        choices: Tensor | None = None,
        sources: Tensor | None = None,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        form, count, launch = weights.format, len(weights.encoded[0]), self._launch
        encoding = form.encoding
        assert x.shape[-1] == form.inputs
        if weights.order is not None:
            ordered = launch.new(*out.shape[:-1], form.inputs)
            operands = view(x), weights.order, choices, sources, view(ordered)
            launch.tiled(rowwise.reorder, ordered, *operands)
            x, sources = ordered, None
        if choices is None:
            tile = tile_for(form, len(out))
            tiling, layers = Tiling(ceil_div(len(out), tile.products)), parts_of(out)
        else:
            tile = tile_for(form, ceil_div(choices.numel(), count))
            tiling, layers = self._tiling(choices, count, tile.products), 1
        data, scales = weights.encoded[0], (*weights.encoded, None)[1]
        codes = encoding if isinstance(encoding, Codes) else None
        groups = form.inputs // encoding.group if isinstance(encoding, Int8 | Codes) else 1
        # Experts are known early only if the product before has read the same list of them.
        is_known = tiling.matrices is self._last_matrices
        may_prefetch = tiling.tiles == 1 if choices is None else is_known
        self._last_matrices = tiling.matrices
        is_plain = isinstance(encoding, Floats) and encoding != _BF16  # without tensor cores
        launch(
            matmul,
            (ceil_div(form.rows, tile.rows), tiling.tiles, layers),
            *map(view, (*self._inputs(x, encoding), data, scales)),
            *(weights.bias, tiling.products, tiling.matrices, sources),
            *(view(residual), view(out), len(out)),
            PARTS=1 if choices is None else parts_of(out),
            OUTPUTS=form.outputs,
            K=form.inputs,
            GATED=form.gated,
            F=function_of(weights.activation),
            SCALE=float(scale),
            GROUP=encoding.group if isinstance(encoding, Int8) else None,
            CODES=codes and code_layout(codes, form.inputs),
            INTEGER_SCALING=codes and codes.integer_scaling,
            M=tile.products,
            N=tile.rows,
            STEP=tile.inputs,
            STAGES=tile.stages,
            TOGETHER=math.gcd(tile.groups, groups),
            FLIPPED=tile.flipped,
            AHEAD=_ahead(data, max(layers, tiling.tiles)) if may_prefetch and not codes else 0,
            result=Result(out, 1) if encoding == _BF16 else None,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255 if is_plain or codes or tile.warps == 8 else None,  # ptxas's limit spills.
        )
        return out

    def _inputs(self, x: Tensor, encoding: Encoding) -> Rounded:
        if isinstance(encoding, Int8 | Codes):
            return round_inputs(self._launch, x, encoding)
        return round_to_bf16(self._launch, x) if encoding == _BF16 else Rounded(x)

    def _tiling(self, choices: Tensor, matrices: int, size: int) -> Tiling:
        """A layer's products all have the same choices, so the last sort is kept."""
        items = choices.numel()
        if len(choices) <= 1:
            return Tiling(items, None, choices)
        if self._sorted and self._sorted[0] is choices and self._sorted[1] == (matrices, size):
            return self._sorted[2]
        tiles = (items + min(items, matrices) * (size - 1)) // size
        lists = (self._launch.new(each, dtype=torch.int32) for each in (tiles * size, tiles))
        tiling = Tiling(tiles, *lists)
        operands = choices, tiling.products, tiling.matrices, items, tiles
        self._launch(
            sort_choices,
            (matrices,),
            *operands,
            M=size,
            BINS=cover(matrices, 32),
            C=min(cover(items, 512), 4096),
            num_warps=16 if items > 1024 else 4,
        )
        self._sorted = choices, (matrices, size), tiling
        return tiling
