"""Rounds activations to int8, as csrc/quantize.h does."""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import hadamard, nearest
from baton.shared.ops.triton.kernels.common import at, kernel


@triton.jit
def _largest_eight(groups):
    """Takes [n, 32] and returns [n, 1], as `round_to_fit` in csrc/code_scaling.h does."""
    N: tl.constexpr = groups.shape[0]
    sums = tl.sum(tl.reshape(tl.abs(groups), [2 * N, 2, 8]), 1)
    sums = tl.sum(tl.reshape(sums, [2 * N, 2, 4]), 1)
    return tl.max(tl.sum(tl.reshape(sums, [N, 4, 2]), 2), 1, keep_dims=True)


@kernel
def quantize(
    x,
    values,
    scales,
    sums,
    items,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROTATION: tl.constexpr,
    ADDED: tl.constexpr,
    DIVISOR: tl.constexpr,
    FACTOR: tl.constexpr,
    SUMMED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    """An item is a group, and a part's last one may be short. Its scale is its largest magnitude
    over DIVISOR, times FACTOR. ADDED is how many products a CPU may add up in 16 bits. From 2
    on, that magnitude covers the sums of neighbours too, and at 8 also half of each sum of eight
    magnitudes. `sums` gets the sum of each SUMMED rounded values."""
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    item, lane = (tl.program_id(0) * R + tl.arange(0, R))[:, None], tl.arange(0, C)[None, :]
    row, part, group = item // (GROUPS * PARTS), item // GROUPS % PARTS, item % GROUPS
    column = group * GROUP + lane
    live = (item < items) & (lane < GROUP) & (column < WIDTH)
    own = hadamard(tl.load(at(x, row, part) + column, live, other=0.0), ROTATION)
    largest = tl.maximum(tl.max(tl.abs(own), 1, keep_dims=True), 1e-30)
    if ADDED > 1:
        even, odd = tl.split(tl.reshape(own, [R, C // 2, 2]))
        room = tl.max(tl.maximum(tl.abs(even + odd), tl.abs(odd)), 1, keep_dims=True)
        if ADDED == 8:
            room = tl.maximum(room, _largest_eight(own) * 0.5)
        largest = tl.maximum(largest, room + 1e-30)
    rounded = nearest(own * tl.div_rn(127.0, largest))
    tl.store(at(values, row, part) + column, rounded.to(tl.int8), live)
    tl.store(at(scales, row, part) + group, tl.div_rn(largest, DIVISOR) * FACTOR, item < items)
    if sums is not None:
        run = group * (GROUP // SUMMED) + tl.arange(0, C // SUMMED)[None, :]
        totals = tl.sum(tl.reshape(rounded, [R, C // SUMMED, SUMMED]), 2)
        tl.store(at(sums, row, part) + run, totals, (item < items) & (run < WIDTH // SUMMED))
