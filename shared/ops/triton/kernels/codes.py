"""Reads matrices of codes, and multiplies them as csrc/code_scaling.h does.

packing.py describes a tile, and CODES is its `CodeLayout`. `tile` points at the tile of
each of a program's rows of the matrix, and `lane` is the row's place in it.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import from_bits
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.overlap import await_inputs

STRETCH = tl.constexpr(256)
SCALE, OFFSET = tl.constexpr(0), tl.constexpr(2)  # the places of their fine factors


@triton.jit
def _levels(tile, lane, group, CODES: tl.constexpr):
    """Returns a group's levels less their centre, as [rows, 32]. A group of 16 comes twice."""
    G: tl.constexpr = CODES.group
    place, index = tl.arange(0, 32)[None, :] % G, group * 64 + lane
    if CODES.bits == 8:
        codes = tl.load((tile + index * G)[:, None] + place).to(tl.int32)
    else:
        both = tl.load((tile + index * (G // 2))[:, None] + place % (G // 2)).to(tl.int32)
        codes = (both >> (place // (G // 2) * 4)) & 15
        if CODES.bits > 4:
            word = tl.load((tile + CODES.high_bits).to(tl.pointer_type(tl.int32)) + index)
            high = word[:, None] >> (place * (CODES.bits - 4))
            codes |= (high & ((1 << (CODES.bits - 4)) - 1)) << 4
    if CODES.table is None:
        levels = codes - CODES.centre
    else:
        WORDS: tl.constexpr = CODES.table
        low = tl.where(codes < 4, WORDS[0], WORDS[1])
        levels = tl.where(codes < 8, low, tl.where(codes < 12, WORDS[2], WORDS[3]))
        levels >>= (codes & 3) * 8
    return levels.to(tl.int8)


@triton.jit
def _factor(tile, lane, first, CODES: tl.constexpr, PLACE: tl.constexpr):
    """Returns a factor's values at the input `first`, as floats or, if they are bytes, as int32."""
    FACTOR: tl.constexpr = CODES.factors[PLACE]
    KIND: tl.constexpr = FACTOR.kind
    start, index = tile + FACTOR.start, first // FACTOR.span * 64 + lane
    if KIND == 0:
        value = tl.load(start.to(tl.pointer_type(tl.float32)) + index)
    elif KIND == 1:
        value = tl.load(start.to(tl.pointer_type(tl.bfloat16)) + index).to(tl.float32)
    elif KIND == 2:
        value = tl.load(start.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    elif KIND == 3:
        value = tl.load(start + index).to(tl.int8, bitcast=True).to(tl.int32)
    else:
        value = tl.load(start + index).to(tl.int32)
        if KIND == 5:
            size = value & 0x7F
            normal = from_bits((size << 20) + (120 << 23))
            magnitude = tl.where(size < 8, size.to(tl.float32) * 2.0**-9, normal)
            value = tl.where(value > 0x7F, -magnitude, magnitude)
        elif KIND == 6:
            value = from_bits(tl.where(value == 0, 1 << 22, value << 23))
    return value


@triton.jit
def _product(tile, lane, first, CODES: tl.constexpr, PLACE: tl.constexpr, FACTOR: tl.constexpr):
    """Returns FACTOR times a scale or an offset."""
    COARSE: tl.constexpr = CODES.factors[PLACE + 1]
    fine = _factor(tile, lane, first, CODES, PLACE).to(tl.float32)
    if COARSE is None:
        result = fine * FACTOR
    else:
        coarse = _factor(tile, lane, first, CODES, PLACE + 1).to(tl.float32)
        result = fine * (tl.div_rn(FACTOR, coarse) if COARSE.divides else coarse * FACTOR)
    return result


@triton.jit
def _group_sums(tile, lane, x, group, CODES: tl.constexpr):
    place = tl.arange(0, 32)[:, None]
    inputs = tl.load(x[None, :] + group * CODES.group + place, place < CODES.group, other=0)
    return tl.dot(_levels(tile, lane, group, CODES), inputs, out_dtype=tl.int32)


@triton.jit
def float_scaled(
    out, tile, lane, x, scales, sums, K: tl.constexpr, CODES: tl.constexpr, TOGETHER: tl.constexpr
):
    """Offsets are added after each stretch. Without them, the loop over the groups is unbroken."""
    G: tl.constexpr = CODES.group
    RUN: tl.constexpr = K if CODES.factors[OFFSET] is None else STRETCH
    for start in range(0, K, RUN):
        end = tl.minimum(start + RUN, K) // G
        for first in range(start // G, end, TOGETHER):
            for number in tl.static_range(TOGETHER):
                group = first + number
                own = _product(tile, lane, group * G, CODES, SCALE, CODES.unit)
                scale = own[:, None] * tl.load(scales + group)[None, :]
                out = tl.fma(_group_sums(tile, lane, x, group, CODES).to(tl.float32), scale, out)
        if CODES.factors[OFFSET] is not None:
            for group in range(start // G, end):
                offset = _product(tile, lane, group * G, CODES, OFFSET, 1.0)
                if CODES.centre != 0:
                    own = _product(tile, lane, group * G, CODES, SCALE, CODES.unit)
                    offset = tl.fma(own, CODES.centre * 1.0, offset)
                total = tl.load(scales + group) * tl.load(sums + group).to(tl.float32)
                out = tl.fma(offset[:, None], total[None, :], out)
    return out


@triton.jit
def integer_scaled(
    out, tile, lane, x, scales, sums, K: tl.constexpr, CODES: tl.constexpr, TOGETHER: tl.constexpr
):
    G: tl.constexpr = CODES.group
    for start in range(0, K, STRETCH):
        totals, offsets = tl.zeros(out.shape, tl.int32), tl.zeros(out.shape, tl.int32)
        for first in range(
            0,
            STRETCH // G if K % STRETCH.value == 0 else tl.minimum(STRETCH, K - start) // G,
            TOGETHER,
        ):
            for number in tl.static_range(TOGETHER):
                group = start // G + first + number
                byte = _factor(tile, lane, group * G, CODES, SCALE)
                totals += _group_sums(tile, lane, x, group, CODES) * byte[:, None]
                if CODES.factors[OFFSET] is not None:
                    byte = _factor(tile, lane, group * G, CODES, OFFSET)
                    offsets += byte[:, None] * tl.load(sums + group)[None, :]
        own = totals.to(tl.float32) * _factor(tile, lane, start, CODES, SCALE + 1)[:, None]
        if CODES.factors[OFFSET] is not None:
            unit = _factor(tile, lane, start, CODES, OFFSET + 1)
            own = tl.fma(offsets.to(tl.float32), unit[:, None], own)
        out = tl.fma(own, tl.load(scales + start // STRETCH)[None, :], out)
    return out


@kernel
def embed_codes(
    table, tokens, out, rows, CODES: tl.constexpr, FACTOR: tl.constexpr, R: tl.constexpr
):
    """A program decodes one group of R tokens."""
    await_inputs()
    row, group = tl.program_id(0) * R + tl.arange(0, R), tl.program_id(1)
    token, first = tl.load(tokens + row, row < rows, other=0), group * CODES.group
    tile, lane = at(table, token // 64, 0), token % 64
    levels = _levels(tile, lane, group, CODES).to(tl.float32)
    scale = _product(tile, lane, first, CODES, SCALE, CODES.unit)[:, None]
    if CODES.factors[OFFSET] is None:
        weights = levels * scale
    else:
        offset = _product(tile, lane, first, CODES, OFFSET, 1.0)[:, None]
        weights = (levels + CODES.centre) * scale + offset
    place = tl.arange(0, 32)[None, :]
    live = (row < rows)[:, None] & (place < CODES.group)
    tl.store(at(out, row[:, None], 0) + first + place, weights * FACTOR, live)
