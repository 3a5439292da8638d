"""Rounds activations to int8, as csrc/quantize.h does. ROUNDING is a `Rounding`."""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import hadamard, nearest
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.overlap import await_inputs


@triton.jit
def _largest_eight(groups):
    """Takes [n, 32] and returns [n, 1], as `room_to_fit` in csrc/code_scaling.h does."""
    N: tl.constexpr = groups.shape[0]
    sums = tl.sum(tl.reshape(tl.abs(groups), [2 * N, 2, 8]), 1)
    sums = tl.sum(tl.reshape(sums, [2 * N, 2, 4]), 1)
    return tl.max(tl.sum(tl.reshape(sums, [N, 4, 2]), 2), 1, keep_dims=True)


@triton.jit
def _rounded(groups, ROUNDING: tl.constexpr):
    """Takes a group in each row, and returns its values in int32 and its scale."""
    own = hadamard(groups, ROUNDING.rotation)
    largest = tl.maximum(tl.max(tl.abs(own), 1, keep_dims=True), 1e-30)
    if ROUNDING.added > 1:
        even, odd = tl.split(tl.reshape(own, [own.shape[0], own.shape[1] // 2, 2]))
        room = tl.max(tl.maximum(tl.abs(even + odd), tl.abs(odd)), 1, keep_dims=True)
        if ROUNDING.added == 8:
            room = tl.maximum(room, _largest_eight(own) * 0.5)
        largest = tl.maximum(largest, room + 1e-30)
    scale = tl.div_rn(largest, ROUNDING.divisor) * ROUNDING.factor
    return nearest(own * tl.div_rn(127.0, largest)), scale


@triton.jit
def _store_runs(target, runs, first, live, WIDTH: tl.constexpr, SIZE: tl.constexpr):
    """Stores a number for each run of SIZE values. `first` counts the values before each row."""
    run = tl.arange(0, runs.shape[1])[None, :]
    tl.store(target + first // SIZE + run, runs, live & (first % WIDTH + run * SIZE < WIDTH))


@triton.jit
def store_rounded(
    x, first, live, values, scales, sums, WIDTH: tl.constexpr, ROUNDING: tl.constexpr
):
    """Lets the kernel that computes a contiguous tensor also round it, to bf16 if ROUNDING is None.
    Row i of x has whole groups from the value `first[i]` on, up to the next multiple of WIDTH."""
    if values is not None:
        R: tl.constexpr = x.shape[0]
        C: tl.constexpr = x.shape[1]
        if ROUNDING is None:
            rounded = x
        else:
            G: tl.constexpr = ROUNDING.group
            rounded, scale = _rounded(tl.reshape(x, [R * C // G, G]), ROUNDING)
            rounded = tl.reshape(rounded, [R, C])
            _store_runs(scales, tl.reshape(scale, [R, C // G]), first, live, WIDTH, G)
            if sums is not None:
                totals = tl.sum(tl.reshape(rounded, [R, C // ROUNDING.summed, ROUNDING.summed]), 2)
                _store_runs(sums, totals, first, live, WIDTH, ROUNDING.summed)
        _store_runs(values, rounded.to(values.dtype.element_ty), first, live, WIDTH, 1)


@kernel
def quantize(
    x,
    values,
    scales,
    sums,
    items,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUNDING: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    """An item is a group, and a part's last one may be short."""
    GROUP: tl.constexpr = ROUNDING.group
    SUMMED: tl.constexpr = ROUNDING.summed
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    await_inputs()
    item, lane = (tl.program_id(0) * R + tl.arange(0, R))[:, None], tl.arange(0, C)[None, :]
    row, part, group = item // (GROUPS * PARTS), item // GROUPS % PARTS, item % GROUPS
    column = group * GROUP + lane
    live = (item < items) & (lane < GROUP) & (column < WIDTH)
    rounded, scale = _rounded(tl.load(at(x, row, part) + column, live, other=0.0), ROUNDING)
    tl.store(at(values, row, part) + column, rounded.to(tl.int8), live)
    tl.store(at(scales, row, part) + group, scale, item < items)
    if sums is not None:
        run = group * (GROUP // SUMMED) + tl.arange(0, C // SUMMED)[None, :]
        totals = tl.sum(tl.reshape(rounded, [R, C // SUMMED, SUMMED]), 2)
        tl.store(at(sums, row, part) + run, totals, (item < items) & (run < WIDTH // SUMMED))
