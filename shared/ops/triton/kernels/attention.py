"""Grouped and latent attention, as results for spans of keys that are merged in order.

PLAN is a `Plan`.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import NEVER, exp, hadamard
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.keys import columns, find, reach
from baton.shared.ops.triton.kernels.overlap import await_inputs, prefetch
from baton.shared.ops.triton.kernels.quantize import store_rounded
from baton.shared.ops.triton.kernels.spans import SPAN, TOP_WEIGHT, span_result

LOG2_E, LN2 = tl.constexpr(1.44269504), tl.constexpr(0.693147181)


@triton.jit
def _beginning(sinks, head, live, IN_INTEGERS: tl.constexpr):
    top, total = tl.full(head.shape, NEVER, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + head, live, other=0.0) * LOG2_E
        total += TOP_WEIGHT if IN_INTEGERS else 1.0
    return top, total


@triton.jit
def _merged(top, total, values, added_top, added_total, added_values):
    """Merges a span's result into the result so far, as `Partials::merge` in csrc/spans.h does."""
    counts = added_total != 0.0
    is_higher = counts & (added_top > top)
    lower = tl.where(counts, exp(-tl.abs(added_top - top) * LN2), 0.0)
    kept, share = tl.where(is_higher, lower, 1.0), tl.where(is_higher, 1.0, lower)
    values = tl.fma(added_values, share, values * kept)
    return tl.where(is_higher, added_top, top), total * kept + added_total * share, values


@triton.jit
def _output(values, total, WIDTH: tl.constexpr, IN_INTEGERS: tl.constexpr):
    if IN_INTEGERS:
        values, total = hadamard(values, WIDTH & -WIDTH), total * (WIDTH & -WIDTH)
    return values * tl.div_rn(1.0, total)


@kernel
def cut_rows(first_rows, real_rows, out, tiles, MOST: tl.constexpr, C: tl.constexpr):
    """Cuts each sequence into tiles of up to MOST rows. `out` gets each tile's first and last row.
    The tiles that are left over have 0 and -1."""
    await_inputs()
    rows, lane, placed = tl.load(real_rows), tl.arange(0, C), tl.full([], 0, tl.int32)
    for done in range(0, rows, C):
        row = done + lane
        first = tl.load(first_rows + row, row < rows, other=0)
        following = tl.load(first_rows + row + 1, row + 1 < rows, other=-1)
        member = (row - first) % MOST
        is_last = (row < rows) & ((member == MOST - 1) | (following != first))
        own = out + 2 * (placed + tl.cumsum(is_last.to(tl.int32), 0) - 1)
        tl.store(own, row - member, is_last)
        tl.store(own + 1, row, is_last)
        placed += tl.sum(is_last.to(tl.int32))
    for done in range(2 * placed, 2 * tiles, C):
        tl.store(out + done + lane, -(lane % 2), done + lane < 2 * tiles)


@kernel
def attend(
    q,
    q_tail,
    q_scales,
    tail_scales,
    near_keys,
    near_words,
    near_starts,
    far_keys,
    far_words,
    far_starts,
    selection,
    sinks,
    tables,
    positions,
    row_tiles,
    partials,
    out,
    items,
    places,
    PLAN: tl.constexpr,
    C: tl.constexpr,
    C_TAIL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    M: tl.constexpr,
    AHEAD: tl.constexpr,
):
    """A program takes M queries that read the same keys: heads of one GROUP, in one row or in the
    rows of one of the `row_tiles`. C and C_TAIL cover the widths of a key's head and tail.

    With `partials`, a program computes one span. They are the tops, totals and values, each with
    `places` results for every item. AHEAD bytes of each of the span's keys are then fetched while
    the kernel before still runs. Otherwise a program merges all its spans, and writes `out`.
    """
    TOGETHER: tl.constexpr = min(GROUP, M)
    PIECES: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER
    PROGRAMS: tl.constexpr = HEADS // GROUP * PIECES  # of one tile
    WIDTH: tl.constexpr = PLAN.width
    if row_tiles is not None:
        await_inputs()
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # The rows with the most keys begin first.
    tile, piece = program // PROGRAMS, program % PROGRAMS
    first_row = tile if row_tiles is None else tl.load(row_tiles + 2 * tile)
    last_row = tile if row_tiles is None else tl.load(row_tiles + 2 * tile + 1)
    position = tl.load(positions + first_row)
    first_key, shared_limit = reach(position, PLAN)
    shared_first, key_limit = reach(tl.load(positions + last_row, last_row >= 0, other=-1), PLAN)
    first_span, end_span = first_key // SPAN, (key_limit + (SPAN - 1)) // SPAN
    m, key_head = tl.arange(0, M), piece // PIECES
    row, member = first_row + m // TOGETHER, piece % PIECES * TOGETHER + m % TOGETHER
    live, head = (row <= last_row) & (member < GROUP), key_head * GROUP + member
    first, limit = reach(tl.load(positions + row, live, other=-1)[:, None], PLAN)

    near = near_keys, near_words, tables + tl.load(near_starts + first_row)
    far = far_keys, far_words, tables + tl.load(far_starts + first_row)
    source = near, far, selection, first_row, key_head, position, first_key, key_limit
    if partials is not None:
        first_span += tl.program_id(1)
        if AHEAD > 0:
            keys, _, seen = find(source, first_span * SPAN + tl.arange(0, SPAN), PLAN)
            prefetch(keys, tl.where(seen, AHEAD, 0))
    await_inputs()
    if partials is not None and first_span >= end_span:
        return
    KIND: tl.constexpr = far_keys[0].dtype.element_ty
    own = columns(at(q, row, head), live, WIDTH, C).to(KIND)
    tail, scale = own, tl.full([M, 1], SCALE, tl.float32)
    if q_scales is not None:
        scale = tl.load(at(q_scales, row, head), live, other=0.0)[:, None]
    tail_scale = scale
    if PLAN.tail > 0:
        tail = columns(at(q_tail, row, head), live, PLAN.tail, C_TAIL).to(KIND)
        if tail_scales is not None:
            tail_scale = tl.load(at(tail_scales, row, head), live, other=0.0)[:, None]
    queries = own, tail, scale, tail_scale, first, limit, shared_first, shared_limit

    item, column = (row * HEADS + head).to(tl.int64)[:, None], tl.arange(0, C)[None, :]
    exists = live[:, None]
    mask = exists & (column < WIDTH)
    if partials is not None:
        top, total, result = span_result(queries, source, first_span, PLAN)
        item += (first_span % places).to(tl.int64) * items
        tl.store(partials[0] + item, top, exists)
        tl.store(partials[1] + item, total, exists)
        tl.store(partials[2] + item * WIDTH + column, result, mask)
    else:
        top, total = _beginning(sinks, head[:, None], exists, tl.int8 == KIND)
        target, result = out + item * WIDTH + column, tl.zeros(own.shape, tl.float32)
        for span in range(first_span, end_span):
            added_top, added_total, added = span_result(queries, source, span, PLAN)
            if PLAN.in_memory:  # The values so far wait there, because the registers are full.
                kept = tl.load(target, mask & (span > first_span), other=0.0)
                top, total, kept = _merged(top, total, kept, added_top, added_total, added)
                tl.debug_barrier()
                tl.store(target, kept, mask)
                tl.debug_barrier()
            else:
                top, total, result = _merged(top, total, result, added_top, added_total, added)
        if PLAN.in_memory:
            result = tl.load(target, mask & (end_span > first_span), other=0.0)
            tl.debug_barrier()
        tl.store(target, _output(result, total, WIDTH, tl.int8 == KIND), mask)


@kernel
def finish(
    partials,
    sinks,
    positions,
    out,
    items,
    places,
    PLAN: tl.constexpr,
    HEADS: tl.constexpr,
    IN_INTEGERS: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    values=None,
    scales=None,
    sums=None,
    ROUNDING: tl.constexpr = None,
):
    """Turns the partial results of `attend` into its output. With `values`, it also rounds that."""
    WIDTH: tl.constexpr = PLAN.width
    item = (tl.program_id(0) * R + tl.arange(0, R)).to(tl.int64)[:, None]
    column, exists = tl.arange(0, C)[None, :], item < items
    mask = exists & (column < WIDTH)
    first, limit = reach(tl.load(positions + item // HEADS, exists, other=-1), PLAN)
    first, end = first // SPAN, (limit + (SPAN - 1)) // SPAN
    top, total = _beginning(sinks, item % HEADS, exists, IN_INTEGERS)
    result = tl.zeros([R, C], tl.float32)
    most = tl.max(end - first)
    await_inputs()
    for done in range(0, most, 8):
        for step in tl.static_range(8):  # Their loads then overlap.
            span = first + done + step
            own, live = (span % places).to(tl.int64) * items + item, span < end
            added_top = tl.load(partials[0] + own, live, other=0.0)
            added_total = tl.load(partials[1] + own, live, other=0.0)
            added = tl.load(partials[2] + own * WIDTH + column, live & mask, other=0.0)
            top, total, result = _merged(top, total, result, added_top, added_total, added)
    result = _output(result, total, WIDTH, IN_INTEGERS)
    tl.store(out + item * WIDTH + column, result, mask)
    store_rounded(result, item * WIDTH, exists, values, scales, sums, WIDTH, ROUNDING)
