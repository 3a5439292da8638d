"""Unpacks GGUF's quantised blocks into the codes and factors that the kernels take, without
rounding. A block holds 32, 64 or 256 consecutive weights of a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton.shared.ops.encodings.base import Parts
from baton.shared.ops.encodings.codes import Codes, Factor, Table

Array = NDArray[Any]


@dataclass(frozen=True)
class BlockType:
    encoding: Codes
    layout: str  # a block's fields, each as name:bytes
    unpack: Callable[[Array], Sequence[Array]]  # gives the encoding's parts in any shape
    scaled: bool = False  # whether the last factor is the whole matrix's, which no block holds

    def parts(self, rows: NDArray[np.uint8], inputs: int, scale: float) -> Parts:
        """Unpacks the bytes of some rows."""
        fields = (field.split(":") for field in self.layout.split())
        blocks = rows.reshape(-1).view([(name, np.uint8, (int(size),)) for name, size in fields])
        types = torch.uint8, *(factor.dtype for factor in self.encoding.factors)
        parts = [np.ascontiguousarray(part).reshape(len(rows), -1) for part in self.unpack(blocks)]
        if self.scaled:
            count = self.encoding.factors[-1].count(inputs)
            parts.append(np.full((len(rows), count), scale, np.float32))
        return [torch.from_numpy(part).view(to) for part, to in zip(parts, types, strict=True)]


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Gives each field of `bits` bits a byte. Every `run` bytes hold several runs of that many
    values, of which the first has the lowest bits. The result is flat.

    numpy is quick only in long loops, so this shifts the whole array and moves runs as one item.
    """
    flat, item = np.ascontiguousarray(packed).reshape(-1), f"V{run}"
    runs = np.empty((flat.size // run, 8 // bits), item)
    for place in range(8 // bits):
        runs[:, place] = (flat >> place * bits & (1 << bits) - 1).view(item)
    return runs.view(np.uint8).reshape(-1)


def _join(low: Array, high: Array) -> Array:
    """Puts higher bits on four low ones."""
    low |= high * np.uint8(16)
    return low


def _nibbles(blocks: Array) -> Array:
    return _spread(blocks["codes"], 4, 16)


def _five_bits(blocks: Array) -> Array:
    high = np.unpackbits(np.ascontiguousarray(blocks["high"]), bitorder="little")
    return _join(_nibbles(blocks), high)


def _k_factors(blocks: Array) -> list[Array]:
    """Q4_K and Q5_K have 8 scales and 8 minimums of 6 bits. The first four of each have a byte,
    whose top bits are those of the last four. Minimums are subtracted, so their unit is negated."""
    first_scales, first_minimums, rest = np.ascontiguousarray(blocks["factors"]).view("<u4").T

    def eight(first: Array, low: Array) -> Array:
        last = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack((first & 0x3F3F3F3F, last), axis=1).view(np.uint8)

    negated = blocks["minimum"] ^ np.array([0, 0x80], np.uint8)
    return [blocks["scale"], eight(first_scales, rest), negated, eight(first_minimums, rest >> 4)]


def _q5_k(blocks: Array) -> list[Array]:
    codes = _join(_spread(blocks["codes"], 4, 32), _spread(blocks["high"], 1, 32))
    return [codes, *_k_factors(blocks)]


def _q6_k(blocks: Array) -> list[Array]:
    codes = _join(_spread(blocks["codes"], 4, 64), _spread(blocks["high"], 2, 32))
    return [codes, blocks["scale"], blocks["factors"]]


def _iq4_xs(blocks: Array) -> list[Array]:
    factors = _join(_spread(blocks["low"], 4, 1), _spread(blocks["high"], 2, 1))
    return [_nibbles(blocks), blocks["scale"], factors - np.uint8(32)]


def _nvfp4(blocks: Array) -> list[Array]:
    """The scales are FP8 without a sign, and FP8's code for NaN stands for zero."""
    scales = blocks["scales"] & 0x7F
    return [_spread(blocks["codes"], 4, 8), scales * (scales != 0x7F)]


_HALF = (Factor(torch.float16, 32),)
_UNIT = Factor(torch.float16, 256)
_TWO_LEVELS = _UNIT, Factor(torch.uint8, 32)

BLOCK_TYPES = {
    "Q4_0": BlockType(Codes(4, 32, _HALF), "scale:2 codes:16", lambda b: [_nibbles(b), b["scale"]]),
    "Q4_1": BlockType(
        Codes(4, 32, _HALF, _HALF),
        "scale:2 offset:2 codes:16",
        lambda b: [_nibbles(b), b["scale"], b["offset"]],
    ),
    "Q5_0": BlockType(
        Codes(5, 32, _HALF), "scale:2 high:4 codes:16", lambda b: [_five_bits(b), b["scale"]]
    ),
    "Q5_1": BlockType(
        Codes(5, 32, _HALF, _HALF),
        "scale:2 offset:2 high:4 codes:16",
        lambda b: [_five_bits(b), b["scale"], b["offset"]],
    ),
    "Q8_0": BlockType(  # The file's codes are signed.
        Codes(8, 32, _HALF), "scale:2 codes:32", lambda b: [b["codes"] ^ 0x80, b["scale"]]
    ),
    "Q4_K": BlockType(
        Codes(4, 32, _TWO_LEVELS, _TWO_LEVELS),
        "scale:2 minimum:2 factors:12 codes:128",
        lambda b: [_spread(b["codes"], 4, 32), *_k_factors(b)],
    ),
    "Q5_K": BlockType(
        Codes(5, 32, _TWO_LEVELS, _TWO_LEVELS),
        "scale:2 minimum:2 factors:12 high:32 codes:128",
        _q5_k,
    ),
    "Q6_K": BlockType(
        Codes(6, 16, (_UNIT, Factor(torch.int8, 16))), "codes:128 high:64 factors:16 scale:2", _q6_k
    ),
    "IQ4_NL": BlockType(
        Codes(4, 32, _HALF, table=Table.IQ4),
        "scale:2 codes:16",
        lambda b: [_nibbles(b), b["scale"]],
    ),
    "IQ4_XS": BlockType(
        Codes(4, 32, (_UNIT, Factor(torch.int8, 32)), table=Table.IQ4),
        "scale:2 high:2 low:4 codes:128",
        _iq4_xs,
    ),
    "MXFP4": BlockType(
        Codes(4, 32, (Factor(torch.float8_e8m0fnu, 32),), table=Table.E2M1),
        "exponent:1 codes:16",
        lambda b: [_nibbles(b), b["exponent"]],
    ),
    "NVFP4": BlockType(
        Codes(
            4, 16, (Factor(torch.float8_e4m3fn, 16), Factor(torch.float32, 256)), table=Table.E2M1
        ),
        "scales:4 codes:32",
        _nvfp4,
        scaled=True,
    ),
}
