"""Packs matrices into the layouts that csrc/tile.h and csrc/code_layout.h describe."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.encodings.codes import STRETCH, Codes, Factor
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import CANDIDATES, FittedInt4
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.native.library import Library

TILE = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their size


def encode(library: Library, matrix: Tensor, encoding: Encoding) -> Parts:
    """Implements `Backend.encode`, with a kernel where torch would be slow."""
    if isinstance(encoding, Int8) and encoding.rotated:
        values = torch.empty(matrix.shape, dtype=torch.int8)
        scales = torch.empty(len(matrix), matrix.shape[1] // encoding.group)
        library.call("quantize", len(matrix), matrix.float().contiguous(), values, scales)
        return values, scales
    if isinstance(encoding, FittedInt4):
        return encoding.encode(matrix, partial(_fit_groups, library))
    return encoding.encode(matrix)


def _fit_groups(library: Library, groups: Tensor) -> tuple[Tensor, Tensor]:
    rows, fits = groups.flatten(0, 1).contiguous(), torch.empty(*groups.shape[:2], 2)
    library.call("fit_groups", len(rows), rows, CANDIDATES, fits.view(-1, 2))
    return fits[..., 0], fits[..., 1]


def pack(parts: Parts, form: MatrixFormat) -> list[Tensor]:
    """Implements `Backend.pack`. int8 weights are stored plus 128, as csrc/dot_int8.h needs
    them."""
    if isinstance(form.encoding, Codes):
        return [_pack_codes(parts, form.encoding, form.gated)]
    data, *scales = (_tiles(part, form.gated) for part in parts)
    if isinstance(form.encoding, Int8):
        data = data.view(torch.uint8) ^ 0x80
    word = torch.int16 if data.dtype == torch.float16 else torch.int32
    return [_interleave(data, word), *(_interleave(each, torch.int32) for each in scales)]


def packed_span(factor: Factor) -> int:
    """Returns how many inputs one packed value of a factor covers. Where a span crosses the end of
    a stretch, its value is repeated."""
    return math.gcd(factor.span, STRETCH)


def _pack_codes(parts: Parts, codes: Codes, gated: bool) -> Tensor:
    """Returns [tiles, bytes]. For each stretch, a tile has its factors and then its codes."""
    inputs, columns = parts[0].shape[1], []
    for factor, values in zip(codes.factors, parts[1:], strict=True):
        span, bits = packed_span(factor), values.view(_INTEGERS[factor.dtype.itemsize])
        assert values.dtype == factor.dtype and values.shape[1] == factor.count(inputs)
        columns.append((bits[:, torch.arange(0, inputs, span) // factor.span], STRETCH // span))
    columns.append((codes.to_words(parts[0]), STRETCH * codes.bits // 32))
    by_stretch = [
        _interleave(_tiles(values, gated), values.dtype).split(TILE * count, 1)
        for values, count in columns
    ]
    pieces = (piece for stretch in zip(*by_stretch, strict=True) for piece in stretch)
    return torch.cat([piece.view(torch.uint8) for piece in pieces], 1)


def _tiles(rows: Tensor, gated: bool) -> Tensor:
    """Cuts a matrix into [tiles, TILE, inputs], padded with zero rows. A gated tile has half its
    rows from the gate and half from the up projection."""
    halves = rows.chunk(2) if gated else (rows,)
    size = TILE // len(halves)
    padded = (pad(half, (0, 0, 0, -len(half) % size)) for half in halves)
    return torch.cat([half.unflatten(0, (-1, size)) for half in padded], dim=1)


def _interleave(tiles: Tensor, word: torch.dtype) -> Tensor:
    """Reorders each tile so that the same word of all its rows lies together."""
    words = tiles.contiguous().view(word)  # [tiles, TILE, words]
    return words.transpose(1, 2).flatten(1).view(tiles.dtype)
