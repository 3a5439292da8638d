"""The Triton back end's layout of a matrix.

Rows are padded to whole tiles of 64. A gated matrix alternates gate rows and up rows. Floats and
int8 values stay [rows, inputs], and the scales of int8 are [tiles, groups, 64].

Codes are [tiles, bytes]. A tile has these parts, each of which is [count, 64, its bytes]:
1. Each group's codes. Below 8 bits, byte i has the low four bits of code i and, above them, those
   of code i + group / 2.
2. With 5 or 6 bits, a word for each group with the codes' high bits, the first code's lowest.
3. The factors.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.shared.ops.encodings.base import Parts
from baton.shared.ops.encodings.codes import FACTOR_TYPES, Codes, Factor
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.native.packing import packed_span

TILE = 64


def pack(parts: Parts, form: MatrixFormat) -> list[Tensor]:
    """Implements `Backend.pack`."""
    if not isinstance(form.encoding, Codes):
        data, *scales = (_rows(part, form.gated) for part in parts)
        return [data, *(_tiles(each[..., None]) for each in scales)]
    factors = [each.contiguous()[..., None].view(torch.uint8) for each in parts[1:]]
    pieces = *_code_bytes(parts[0], form.encoding), *factors
    return [torch.cat([_tiles(_rows(piece, form.gated)) for piece in pieces], 1)]


def _rows(rows: Tensor, gated: bool) -> Tensor:
    if gated:
        rows = torch.stack(rows.chunk(2), 1).flatten(0, 1)
    return pad(rows, (0, 0) * (rows.ndim - 1) + (0, -len(rows) % TILE))


def _tiles(rows: Tensor) -> Tensor:
    """Turns [rows, count, size] into [tiles, count * 64 * size]."""
    return rows.reshape(-1, TILE, *rows.shape[1:]).transpose(1, 2).flatten(1)


def _code_bytes(values: Tensor, codes: Codes) -> list[Tensor]:
    groups = values.reshape(len(values), -1, codes.group)
    if codes.bits == 8:
        return [groups]
    first, second = (groups & 15).chunk(2, dim=2)
    if codes.bits == 4:
        return [first | second << 4]
    places = torch.arange(0, 8, codes.bits - 4, dtype=torch.uint8, device=values.device)
    high = (groups >> 4).view(*groups.shape[:2], 4, -1) << places
    return [first | second << 4, high.sum(-1, dtype=torch.uint8)]


@dataclass(frozen=True)
class PlacedFactor:
    kind: int  # its index in FACTOR_TYPES
    span: int
    start: int  # in the tile
    divides: bool


@dataclass(frozen=True)
class CodeLayout:
    """Describes a tile to kernels/codes.py. Triton 3.6 cannot take tuples within tuples."""

    bits: int
    group: int
    centre: int
    table: tuple[int, ...] | None  # the levels, four to a word
    unit: float
    high_bits: int  # where they start in the tile
    factors: tuple[PlacedFactor | None, ...]  # the scale's fine and coarse one, then the offset's


@functools.cache
def code_layout(codes: Codes, inputs: int) -> CodeLayout:
    """The centre, and which of two factors is the fine one, are as in the native kernels, because
    both decide a rounding."""
    end, factors = TILE * inputs * codes.bits // 8, []
    for factor in codes.factors:
        kind = FACTOR_TYPES.index(factor.dtype)
        factors.append(PlacedFactor(kind, factor.span, end, factor.divisor))
        end += TILE * factor.count(inputs) * factor.dtype.itemsize

    def pair(own: tuple[Factor, ...], places: list[PlacedFactor]) -> list[PlacedFactor | None]:
        if len(own) < 2:
            return [places[0] if own else None, None]
        fine = not own[1].divisor and packed_span(own[1]) < packed_span(own[0])
        return [places[fine], places[not fine]]

    table, unit = None, 1.0
    if codes.table:
        levels = torch.tensor(codes.table.levels, dtype=torch.int8)
        table, unit = tuple(levels.view(torch.int32).tolist()), codes.table.unit
    centre = 0 if codes.offset and codes.bits == 4 else 1 << codes.bits - 1
    scale = pair(codes.scale, factors[: len(codes.scale)])
    offset = pair(codes.offset, factors[len(codes.scale) :])
    high_bits = TILE * inputs // 2
    return CodeLayout(codes.bits, codes.group, centre, table, unit, high_bits, (*scale, *offset))
