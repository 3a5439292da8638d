"""Matrices of small integer codes with scales, which hold published formats without rounding."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.shared.ops.encodings.base import Encoding, Parts

STRETCH = 256  # inputs that the kernels take together
# The types that a factor may have. csrc/code_layout.h lists them in the same order.
FACTOR_TYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int8,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
)


class Table(Enum):
    """The levels that 4-bit codes stand for, as integers and the unit that they count in."""

    IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), 1.0
    E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), 0.5  # the FP4 numbers

    def __init__(self, levels: tuple[int, ...], unit: float) -> None:
        self.levels, self.unit = levels, unit


class Factor(NamedTuple):
    """One factor of a scale or of an offset. A row has one for each `span` inputs, and its last
    span may be shorter. The second factor of a product may be a `divisor` instead."""

    dtype: torch.dtype
    span: int
    divisor: bool = False

    def count(self, inputs: int) -> int:
        return -(-inputs // self.span)


# The bits, groups and tables for which there are kernels.
_SUPPORTED = {
    *((4, group, table) for group in (16, 32) for table in (None, Table.E2M1)),
    (4, 32, Table.IQ4),
    (5, 32, None),
    (6, 16, None),
    (8, 32, None),
}
# The bits, groups and tables that also have kernels for integer scaling. The last field says
# whether those kernels take an offset.
_INTEGER_SCALED = {(4, 32, None, True), (6, 16, None, False)}


@dataclass(frozen=True)
class Codes(Encoding):
    """weight = scale * level + offset, where the scale and the offset are products of one or two
    factors each.

    With a `table`, the level is the table's entry for the code. Otherwise it is the code itself if
    there is an offset, and the code minus half its range if there is none.

    The parts are the codes, as a uint8 each, then the scale's factors and then the offset's. Every
    span is a multiple of `group`. Activations are int8, with a scale for each `group`, or for each
    STRETCH with `integer_scaling`.
    """

    version = 1
    bits: int
    group: int
    scale: tuple[Factor, ...]
    offset: tuple[Factor, ...] = ()
    table: Table | None = None

    def __post_init__(self) -> None:
        assert (self.bits, self.group, self.table) in _SUPPORTED
        assert 1 <= len(self.scale) <= 2 and len(self.offset) <= 2
        assert not (self.table and self.offset)
        assert all(f.span % self.group == 0 and f.dtype in FACTOR_TYPES for f in self.factors)

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scale + self.offset

    @property
    def integer_scaling(self) -> bool:
        """Whether the scale and the offset are a float for each STRETCH times a byte for each
        group. The kernels then scale a stretch's sums as integers, which is faster."""

        def has_two_levels(product: tuple[Factor, ...]) -> bool:
            levels = [(f.span, f.dtype.is_floating_point, f.divisor) for f in product]
            return levels == [(STRETCH, True, False), (self.group, False, False)]

        kind = self.bits, self.group, self.table, bool(self.offset)
        return kind in _INTEGER_SCALED and all(
            map(has_two_levels, {self.scale, self.offset} - {()})
        )

    def row_bytes(self, inputs: int) -> int:
        return inputs * self.bits // 8 + sum(
            f.count(inputs) * f.dtype.itemsize for f in self.factors
        )

    def encode(self, matrix: Tensor) -> Parts:
        raise NotImplementedError("These codes are read from a checkpoint, never computed.")

    def decode(self, parts: Parts) -> Tensor:
        codes, *factors = parts
        if self.table:
            levels = torch.tensor(self.table.levels, device=codes.device) * self.table.unit
            weights = levels[codes.int()]
        else:
            weights = codes.float() - (0 if self.offset else 1 << self.bits - 1)
        groups = weights.view(len(codes), -1, self.group)
        groups *= self._product(self.scale, factors[: len(self.scale)], groups.shape[1])
        if self.offset:
            groups += self._product(self.offset, factors[len(self.scale) :], groups.shape[1])
        return weights

    def round_inputs(self, x: Tensor) -> Tensor:
        group, inputs = STRETCH if self.integer_scaling else self.group, x.shape[-1]
        groups = pad(x.float(), (0, -inputs % group)).unflatten(-1, (-1, group))
        largest = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30)
        if self.table is Table.IQ4:  # `room_to_fit` in csrc/code_scaling.h says why.
            pairs = groups.unflatten(-1, (-1, 2)).sum(-1).abs()
            eights = groups.abs().unflatten(-1, (2, 4, 2, 2)).sum((-3, -1)).flatten(-2) / 2
            largest = torch.cat((largest, pairs, eights), -1).amax(-1, keepdim=True)
        rounded: Tensor = (groups / largest * 127).round() * (largest / 127)
        return rounded.flatten(-2)[..., :inputs]

    def _product(self, factors: Sequence[Factor], values: Parts, groups: int) -> Tensor:
        """Returns a scale or an offset for each group, as [rows, groups, 1]."""
        first, *others = (
            each.float().repeat_interleave(factor.span // self.group, 1)[:, :groups, None]
            for factor, each in zip(factors, values, strict=True)
        )
        if not others:
            return first
        return first / others[0] if factors[1].divisor else first * others[0]

    def to_words(self, codes: Tensor) -> Tensor:
        """Packs codes into `bits` bits each, as [rows, words] of int32.

        A word has a part of four consecutive codes, one in each byte. Eight codes share a word for
        their low four bits: the first four have the low nibbles. With 5 or 6 bits, each group ends
        with a word for the high bits, in which earlier codes have lower places.
        """
        words = codes.contiguous().view(torch.int32)
        if self.bits == 8:
            return words
        groups = words.unflatten(1, (-1, self.group // 4))
        low = groups if self.bits == 4 else groups & 0x0F0F0F0F
        nibbles: Tensor = low[..., 0::2] | low[..., 1::2] << 4
        if self.bits == 4:
            return nibbles.flatten(1)
        high = ((groups >> 4) & self._high_mask) << self._high_places(codes.device)
        return torch.cat((nibbles, high.sum(-1, keepdim=True, dtype=torch.int32)), -1).flatten(1)

    def from_words(self, words: Tensor) -> Tensor:
        """Undoes `to_words`."""
        if self.bits < 8:
            groups = words.unflatten(1, (-1, self.group * self.bits // 32))
            nibbles = groups[..., : self.group // 8]
            words = torch.stack((nibbles, nibbles >> 4), -1).flatten(2) & 0x0F0F0F0F
            if self.bits > 4:
                high = groups[..., -1:] >> self._high_places(words.device)
                words |= (high & self._high_mask) << 4
        return words.flatten(1).contiguous().view(torch.uint8)

    @property
    def _high_mask(self) -> int:
        return 0x01010101 * ((1 << self.bits - 4) - 1)

    def _high_places(self, device: torch.device) -> Tensor:
        return torch.arange(0, 8, self.bits - 4, dtype=torch.int32, device=device)
