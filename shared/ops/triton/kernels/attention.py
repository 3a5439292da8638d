"""Grouped and latent attention, as partial results for spans of keys that are merged in order.

docs/arithmetic.md defines it for an int8 cache. A cache of floats has the same spans and runs, so
its bits do not depend on the batch either. Scores are in powers of two.

SIGHT says which keys a token sees, as (latent, window, rate, picks):
- In grouped attention, keys are numbered by position, and all are in the `far` cache.
- In latent attention, the window's keys come first, from the `near` cache. Those of the `far` cache
  follow unless the rate is 0, and only those of `selection` if there are picks.

A cache is its keys, its scales' words (caches.py), and where each row's block table begins.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import (
    NEVER,
    ROUNDER,
    bits_of,
    exp,
    from_bits,
    hadamard,
    nearest,
)
from baton.shared.ops.triton.kernels.common import at, kernel, slot_of

SPAN = tl.constexpr(256)
LOG2_E, LN2 = tl.constexpr(1.44269504), tl.constexpr(0.693147181)
TOP_WEIGHT = tl.constexpr(2.0**20)


@triton.jit
def _reach(position, SIGHT: tl.constexpr):
    """Returns the number of the first key that a token sees, and that past its last."""
    end = position + 1
    first = end * 0
    if SIGHT[0]:
        limit = tl.minimum(end, SIGHT[1])
        if SIGHT[2] > 0:
            limit += tl.minimum(end // SIGHT[2], SIGHT[3]) if SIGHT[3] > 0 else end // SIGHT[2]
    else:
        limit = end
        if SIGHT[1] > 0:
            first = tl.maximum(end - SIGHT[1], 0)
    return first, limit


@triton.jit
def _look_up(cache, tables, row, head, position, live, RATE: tl.constexpr, BLOCK: tl.constexpr):
    index = slot_of(tables + tl.load(cache[2] + row), position, live, BLOCK) // RATE
    return at(cache[0], index, head), at(cache[1], index, head)


@triton.jit
def _find(source, number, SIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """Returns where some keys and their scales are, and which of them exist."""
    near, far, selection, tables, row, head, position, first, limit = source
    live = (number >= first) & (number < limit)
    if SIGHT[0] and SIGHT[1] > 0:
        number -= tl.minimum(position + 1, SIGHT[1])
        is_near = number < 0
        keys, words = _look_up(
            near, tables, row, 0, position + 1 + number, live & is_near, 1, BLOCK
        )
    else:
        is_near = number < 0
    if SIGHT[2] > 0:
        if SIGHT[3] > 0:
            number = tl.load(at(selection, row, 0) + number, live & ~is_near, other=-1)
            live &= is_near | (number >= 0)
        far_keys, far_words = _look_up(
            far, tables, row, head, number * SIGHT[2], live & ~is_near, SIGHT[2], BLOCK
        )
        if SIGHT[0] and SIGHT[1] > 0:
            keys, words = tl.where(is_near, keys, far_keys), tl.where(is_near, words, far_words)
        else:
            keys, words = far_keys, far_words
    return keys, words, live


@triton.jit
def _columns(starts, live, WIDTH: tl.constexpr, C: tl.constexpr):
    column = tl.arange(0, C)[None, :]
    return tl.load(starts[:, None] + column, live[:, None] & (column < WIDTH), other=0)


@triton.jit
def _weight_of(x):
    """Approximates TOP_WEIGHT * 2^x, as `weight_of` in csrc/int8_span.h does."""
    shifted = x + ROUNDER
    fraction = x - (shifted - ROUNDER)
    series = tl.fma(fraction, 0.0550089 * TOP_WEIGHT, 0.242211 * TOP_WEIGHT)
    series = tl.fma(tl.fma(series, fraction, 0.693283 * TOP_WEIGHT), fraction, TOP_WEIGHT)
    return tl.where(x >= -40.0, from_bits(bits_of(series) + (bits_of(shifted) << 23)), 0.0)


@triton.jit
def _run(queries, source, number, SIGHT: tl.constexpr, SHAPE: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the scores of a run of keys, their values, and those values' scales in int8."""
    q, q_tail, scale, tail_scale, first, limit = queries
    starts, words, live = _find(source, number, SIGHT, BLOCK)
    if SIGHT[0] and SIGHT[1] > 0 and SHAPE[0] % 16 == 0 and SHAPE[1] % 16 == 0:
        starts = tl.multiple_of(starts, 16)  # The choice between two caches hides that.
    keys = _columns(starts, live, SHAPE[0], q.shape[1])
    if q.dtype == tl.int8:
        word = tl.load(words, live, other=0)[None, :]
        key_scales, second_scales = from_bits(word << 16), from_bits(word & -0x10000)
        scores = tl.dot(q, tl.trans(keys), out_dtype=tl.int32).to(tl.float32) * key_scales * scale
        if SHAPE[1] > 0:
            tails = tl.trans(_columns(starts + SHAPE[0], live, SHAPE[1], q_tail.shape[1]))
            products = tl.dot(q_tail, tails, out_dtype=tl.int32).to(tl.float32)
            scores += products * second_scales * tail_scale
        value_scales = key_scales if SIGHT[0] else second_scales
    else:
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if SHAPE[1] > 0:
            tails = tl.trans(_columns(starts + SHAPE[0], live, SHAPE[1], q_tail.shape[1]))
            scores = tl.dot(q_tail, tails, scores, input_precision="ieee")
        scores *= scale
        value_scales = scale
    values = keys if SIGHT[0] else _columns(starts + SHAPE[0], live, SHAPE[0], q.shape[1])
    is_seen = live[None, :] & (number[None, :] >= first) & (number[None, :] < limit)
    return tl.where(is_seen, scores, NEVER), values, value_scales


@triton.jit
def _span(
    queries,
    source,
    start,
    end,
    SIGHT: tl.constexpr,
    SHAPE: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
):
    """Returns the top, the total and the values of the runs from `start` up to `end`."""
    M: tl.constexpr = queries[0].shape[0]
    top, sums = tl.full([M, 1], NEVER, tl.float32), tl.zeros(queries[0].shape, tl.float32)
    key = tl.arange(0, RUN)
    if queries[0].dtype == tl.int8:
        # A span's scores would not fit the registers, so they are computed twice.
        for run in range(start, end, RUN):
            scores = _run(queries, source, run + key, SIGHT, SHAPE, BLOCK)[0]
            top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        count = tl.zeros([M, 1], tl.int32)
        for run in range(start, end, RUN):
            scores, values, scales = _run(queries, source, run + key, SIGHT, SHAPE, BLOCK)
            weights = _weight_of(scores - top)
            count += tl.sum(nearest(weights), 1, keep_dims=True)
            weights *= scales
            scale = tl.maximum(tl.max(weights, 1, keep_dims=True), 2.0**-100) * (1 / 127)
            levels = nearest(weights * tl.div_rn(1.0, scale)).to(tl.int8)
            sums = tl.fma(tl.dot(levels, values, out_dtype=tl.int32).to(tl.float32), scale, sums)
        total = count.to(tl.float32)
    else:
        total = tl.zeros([M, 1], tl.float32)
        for run in range(start, end, RUN):
            scores, values, _ = _run(queries, source, run + key, SIGHT, SHAPE, BLOCK)
            higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            kept = tl.where(higher == top, 1.0, tl.exp2(top - higher))
            weights = tl.exp2(scores - tl.where(higher == NEVER, 0.0, higher))
            # A sum of integers does not depend on how the compiler spreads it over threads.
            count = tl.sum((weights * 2.0**24 + 0.5).to(tl.int32), 1, keep_dims=True)
            top, total = higher, total * kept + count.to(tl.float32) * 2.0**-24
            sums = tl.dot(weights.to(values.dtype), values, sums * kept, input_precision="ieee")
    return top, total, sums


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
    items,
    places,
    SIGHT: tl.constexpr,
    SHAPE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIVIDED: tl.constexpr,
    M: tl.constexpr,
    RUN: tl.constexpr,
):
    """A program takes M queries that read the same keys: heads of one GROUP, in one row or in the
    rows of one of the `row_tiles`. SHAPE has the widths of a key's head and tail, and then the
    powers of two that cover them.

    `partials` are the tops, totals and values, each with `places` results for every item. If the
    work is DIVIDED, a program computes one span. Otherwise it merges them all, in place 0.
    """
    TOGETHER: tl.constexpr = min(GROUP, M)
    PIECES: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # The rows with the most keys begin first.
    first_row = tile if row_tiles is None else tl.load(row_tiles + 2 * tile)
    last_row = tile if row_tiles is None else tl.load(row_tiles + 2 * tile + 1)
    position = tl.load(positions + first_row)
    first_key = _reach(position, SIGHT)[0]
    key_limit = _reach(tl.load(positions + last_row), SIGHT)[1]
    first_span, end_span = first_key // SPAN, (key_limit + (SPAN - 1)) // SPAN
    if DIVIDED:
        first_span += tl.program_id(2)
        if first_span >= end_span:
            return
    m, key_head = tl.arange(0, M), tl.program_id(1) // PIECES
    row, member = first_row + m // TOGETHER, tl.program_id(1) % PIECES * TOGETHER + m % TOGETHER
    live, head = (row <= last_row) & (member < GROUP), key_head * GROUP + member
    first, limit = _reach(tl.load(positions + row, live, other=-1)[:, None], SIGHT)

    near, far = (near_keys, near_words, near_starts), (far_keys, far_words, far_starts)
    KIND: tl.constexpr = far_keys[0].dtype.element_ty
    own = _columns(at(q, row, head), live, SHAPE[0], SHAPE[2]).to(KIND)
    tail, scale = own, tl.full([M, 1], SCALE, tl.float32)
    if q_scales is not None:
        scale = tl.load(at(q_scales, row, head), live, other=0.0)[:, None]
    tail_scale = scale
    if SHAPE[1] > 0:
        tail = _columns(at(q_tail, row, head), live, SHAPE[1], SHAPE[3]).to(KIND)
        if tail_scales is not None:
            tail_scale = tl.load(at(tail_scales, row, head), live, other=0.0)[:, None]
    queries = own, tail, scale, tail_scale, first, limit
    source = near, far, selection, tables, first_row, key_head, position, first_key, key_limit

    item, column = (row * HEADS + head).to(tl.int64)[:, None], tl.arange(0, SHAPE[2])[None, :]
    exists, begin = live[:, None], first_key // RUN * RUN
    mask = exists & (column < SHAPE[0])
    if DIVIDED:
        start = first_span * SPAN
        end = tl.minimum(start + SPAN, key_limit)
        top, total, values = _span(
            queries, source, tl.maximum(start, begin), end, SIGHT, SHAPE, BLOCK, RUN
        )
        item += (first_span % places).to(tl.int64) * items
        tl.store(partials[2] + item * SHAPE[0] + column, values, mask)
    else:
        top, total = _beginning(sinks, head[:, None], exists, tl.int8 == KIND)
        for span in range(first_span, end_span):
            end = tl.minimum(span * SPAN + SPAN, key_limit)
            added_top, added_total, added = _span(
                queries, source, tl.maximum(span * SPAN, begin), end, SIGHT, SHAPE, BLOCK, RUN
            )
            # The values so far wait in memory, because the registers are full.
            kept = partials[2] + item * SHAPE[0] + column
            values = tl.load(kept, mask & (span > first_span), other=0.0)
            top, total, values = _merged(top, total, values, added_top, added_total, added)
            tl.debug_barrier()
            tl.store(kept, values, mask)
            tl.debug_barrier()
    tl.store(partials[0] + item, top, exists)
    tl.store(partials[1] + item, total, exists)


@kernel
def finish(
    partials,
    sinks,
    positions,
    out,
    items,
    places,
    SIGHT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_INTEGERS: tl.constexpr,
    DIVIDED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    """Turns the partial results of `attend` into its output."""
    item = (tl.program_id(0) * R + tl.arange(0, R)).to(tl.int64)[:, None]
    column, exists = tl.arange(0, C)[None, :], item < items
    mask = exists & (column < WIDTH)
    if DIVIDED:
        first, limit = _reach(tl.load(positions + item // HEADS, exists, other=-1), SIGHT)
        first, end = first // SPAN, (limit + (SPAN - 1)) // SPAN
        top, total = _beginning(sinks, item % HEADS, exists, IN_INTEGERS)
        values = tl.zeros([R, C], tl.float32)
        for step in tl.range(0, tl.max(end - first), num_stages=4):
            own, live = ((first + step) % places).to(tl.int64) * items + item, first + step < end
            added_top = tl.load(partials[0] + own, live, other=0.0)
            added_total = tl.load(partials[1] + own, live, other=0.0)
            added = tl.load(partials[2] + own * WIDTH + column, live & mask, other=0.0)
            top, total, values = _merged(top, total, values, added_top, added_total, added)
    else:
        total = tl.load(partials[1] + item, exists, other=1.0)
        values = tl.load(partials[2] + item * WIDTH + column, mask, other=0.0)
    if IN_INTEGERS:
        values, total = hadamard(values, WIDTH & -WIDTH), total * (WIDTH & -WIDTH)
    tl.store(out + item * WIDTH + column, values * tl.div_rn(1.0, total), mask)
