"""DeepSeek's indexer, as in csrc/indexer.cpp and int8_indexer.cpp. A program has one row."""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import from_bits, nearest, rankable, ranks_of
from baton.shared.ops.triton.kernels.common import at, kernel, slot_of
from baton.shared.ops.triton.kernels.overlap import await_inputs


@kernel
def index_scores(
    q,
    q_scales,
    weights,
    cache,
    words,
    starts,
    tables,
    positions,
    scores,
    first_row,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    RATE: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
    M: tl.constexpr,
    C: tl.constexpr,
    RUN: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Scores KEYS keys, a RUN at a time. A row that will pick all its keys is skipped."""
    await_inputs()
    row, start = first_row + tl.program_id(0), tl.program_id(1) * KEYS
    limit = (tl.load(positions + row) + 1) // RATE
    if (limit <= PICKS) | (limit <= start):
        return
    head, column = tl.arange(0, M)[None, :], tl.arange(0, C)
    mask = (head < HEADS) & (column[:, None] < WIDTH)
    queries = tl.load(at(q, row, head) + column[:, None], mask, other=0)
    queries = queries.to(cache[0].dtype.element_ty)
    weight = tl.load(at(weights, row, 0) + head, head < HEADS, other=0.0)
    if q_scales is not None:
        weight *= tl.load(at(q_scales, row, head), head < HEADS, other=0.0)
        largest = tl.maximum(tl.max(tl.abs(weight)), 2.0**-100)
        weight = nearest(weight * tl.div_rn(32767.0, largest)).to(tl.int64)
    table = tables + tl.load(starts + row)
    for run in range(start, tl.minimum(start + KEYS, limit), RUN):
        key = run + tl.arange(0, RUN)
        index = slot_of(table, key * RATE, key < limit, BLOCK) // RATE
        live = (key < limit)[:, None] & (column[None, :] < WIDTH)
        keys = tl.load(at(cache, index, 0)[:, None] + column[None, :], live, other=0)
        if q_scales is not None:
            products = tl.maximum(tl.dot(keys, queries, out_dtype=tl.int32), 0)
            scale = from_bits(tl.load(at(words, index, 0), key < limit, other=0) << 16)
            own = tl.sum(products.to(tl.int64) * weight, 1).to(tl.float32) * scale
        else:
            own = tl.sum(tl.maximum(tl.dot(keys, queries, input_precision="ieee"), 0.0) * weight, 1)
        tl.store(at(scores, tl.program_id(0), 0) + key, own, key < limit)


@triton.jit
def _ranks(scores, key, limit):
    return ranks_of(rankable(tl.load(scores + key, key < limit, other=0.0)))


@kernel
def top_positions(
    scores, positions, out, first_row, RATE: tl.constexpr, PICKS: tl.constexpr, C: tl.constexpr
):
    """Finds the lowest score that is picked, a byte at a time, and then lists the picks."""
    await_inputs()
    row, lane = first_row + tl.program_id(0), tl.arange(0, C)
    limit, picks = (tl.load(positions + row) + 1) // RATE, at(out, row, 0)
    if limit <= PICKS:
        for first in range(0, PICKS, C):
            key = first + lane
            tl.store(picks + key, tl.where(key < limit, key, -1), key < PICKS)
        return
    own, byte = at(scores, tl.program_id(0), 0), tl.arange(0, 256)
    bar, wanted = tl.full([], 0, tl.uint32), tl.full([], PICKS, tl.int32)
    for level in tl.static_range(4):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, limit, C):
            leading = _ranks(own, first + lane, limit) >> (24 - 8 * level)
            matches = (first + lane < limit) & (leading >> 8 == bar)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=matches)
        found = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= wanted, byte, 0))
        wanted -= tl.sum(tl.where(byte > found, counts, 0))
        bar = (bar << 8) | found.to(tl.uint32)
    for first in range(0, limit, C):  # `wanted` now counts the picks that tie with the bar.
        key = first + lane
        ranks = _ranks(own, key, limit)
        ties = ((key < limit) & (ranks == bar)).to(tl.int32)
        is_picked = ((key < limit) & (ranks > bar)) | ((ties > 0) & (tl.cumsum(ties, 0) <= wanted))
        tl.store(picks + tl.cumsum(is_picked.to(tl.int32), 0) - 1, key, is_picked)
        picks += tl.sum(is_picked.to(tl.int32))
        wanted -= tl.sum(ties)
