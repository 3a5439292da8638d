"""Packs matrices into the layout that csrc/matmul.cpp and csrc/tile.h describe."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.shared.ops.interface import Int8Rows, MatrixFormat
from baton.shared.ops.native.library import Library

TILE = 64


def pack(library: Library, matrix: Tensor | Int8Rows, form: MatrixFormat) -> list[Tensor]:
    """Implements `Backend.pack`. int8 weights are stored plus 128, as csrc/dot_int8.h needs
    them."""
    if isinstance(matrix, Int8Rows):
        values, *others = matrix
    elif form.dtype == torch.int8:
        values = torch.empty(matrix.shape, dtype=torch.int8)
        others = [torch.empty(len(matrix), form.inputs // form.group)]
        library.call("quantize", len(matrix), matrix.float().contiguous(), values, *others)
    else:
        return [_interleave(_tiles(matrix.to(form.dtype), form.gated))]
    offset = _tiles(values, form.gated).view(torch.uint8) ^ 0x80
    return [_interleave(offset), *(_interleave(_tiles(other, form.gated)) for other in others)]


def _tiles(rows: Tensor, gated: bool) -> Tensor:
    """Cuts a matrix into [tiles, TILE, inputs], padded with zero rows. A gated tile has half its
    rows from the gate and half from the up projection."""
    halves = rows.chunk(2) if gated else (rows,)
    size = TILE // len(halves)
    padded = (pad(half, (0, 0, 0, -len(half) % size)) for half in halves)
    return torch.cat([half.unflatten(0, (-1, size)) for half in padded], dim=1)


def _interleave(tiles: Tensor) -> Tensor:
    """Reorders each tile so that the same 32-bit word of all its rows lies together."""
    words = tiles.contiguous().view(torch.int32)  # [tiles, TILE, words]
    return words.transpose(1, 2).flatten(1).view(tiles.dtype)
