"""Writes keys to a cache, and pools DeepSeek-V4's groups.

A cache is a view of its keys, and in int8 a view of the words that hold their two scales. Under a
rate, a row of those views is a whole group's.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import (
    NEVER,
    bits_of,
    exp,
    from_bits,
    hadamard,
    nearest,
)
from baton.shared.ops.triton.kernels.common import at, kernel, slot_of
from baton.shared.ops.triton.kernels.overlap import await_inputs


@triton.jit
def _store_part(source, target, live, WIDTH: tl.constexpr, C: tl.constexpr):
    """Returns the bits of the part's scale, if it has one. `round_part` is in csrc/int8_pages.h."""
    column = tl.arange(0, C)[None, :]
    mask = live & (column < WIDTH)
    x = tl.load(source + column, mask, other=0.0)
    scale = tl.zeros(live.shape, tl.int32)
    if target.dtype.element_ty == tl.int8:
        x = hadamard(x, WIDTH & -WIDTH)
        largest = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 2.0**-60)
        scale = (bits_of(tl.div_rn(tl.minimum(largest, 2.0**100), 127.0)) + 0xFFFF) & -0x10000
        x = nearest(x * tl.div_rn(1.0, from_bits(scale)))
    tl.store(target + column, x.to(target.dtype.element_ty), mask)
    return scale


@kernel
def store(
    first,
    second,
    keys,
    words,
    slots,
    positions,
    items,
    HEADS: tl.constexpr,
    RATE: tl.constexpr,
    WIDTHS: tl.constexpr,
    COVERS: tl.constexpr,
    R: tl.constexpr,
):
    """Stores the one or two parts of each row. COVERS has their WIDTHS as powers of two."""
    item = (tl.program_id(0) * R + tl.arange(0, R))[:, None]
    row, head = item // HEADS, item % HEADS
    slot = tl.load(slots + row, item < items, other=-1)
    live = (slot >= 0) & ((tl.load(positions + row, item < items, other=0) + 1) % RATE == 0)
    target = at(keys, slot // RATE, head)
    await_inputs()
    word = _store_part(at(first, row, head), target, live, WIDTHS[0], COVERS[0]) >> 16
    if second is not None:
        word |= _store_part(at(second, row, head), target + WIDTHS[0], live, WIDTHS[1], COVERS[1])
    if words is not None:
        tl.store(at(words, slot // RATE, head), word, live)


@triton.jit
def _pending(keys, table, biases, position, end, column, SHAPE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns a token's values, and their logits."""
    RATE: tl.constexpr = SHAPE[0]
    VALUES: tl.constexpr = SHAPE[1]
    own = column + tl.where(position < end - RATE, 0, VALUES - SHAPE[2])
    token = at(keys, slot_of(table, position, position < end, BLOCK), 0) + own
    live = column < SHAPE[2]
    bias = tl.load(biases + position % RATE * VALUES + own, live)
    return tl.load(token, live).to(tl.float32), tl.load(token + VALUES, live).to(tl.float32) + bias


@kernel
def pool_groups(
    keys,
    tables,
    starts,
    positions,
    biases,
    out,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
    C: tl.constexpr,
):
    """As in csrc/compress.cpp. SHAPE has the rate, a token's values and the result's width."""
    await_inputs()
    row, column = tl.program_id(0), tl.program_id(1) * C + tl.arange(0, C)
    end, mean = tl.load(positions + row) + 1, tl.zeros([C], tl.float32)
    if (end > 0) & (end % SHAPE[0] == 0):
        table = tables + tl.load(starts + row)
        first = tl.maximum(end - SHAPE[0] * SHAPE[1] // SHAPE[2], 0)
        largest, total = tl.full([C], NEVER, tl.float32), tl.zeros([C], tl.float32)
        for position in range(first, end):
            logit = _pending(keys, table, biases, position, end, column, SHAPE, BLOCK)[1]
            largest = tl.maximum(largest, logit)
        for position in range(first, end):
            value, logit = _pending(keys, table, biases, position, end, column, SHAPE, BLOCK)
            weight = exp(logit - largest)
            total += weight
            mean += weight * value
        mean = tl.div_rn(mean, total)
    tl.store(at(out, row, 0) + column, mean, column < SHAPE[2])
