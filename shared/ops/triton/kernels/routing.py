"""Choosing experts, as in csrc/routing.cpp, and sorting the choices for the experts' products."""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import (
    NEVER,
    bits_of,
    exp,
    fold,
    from_bits,
    rankable,
    ranks_of,
    sigmoid,
)
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.elementary import softplus
from baton.shared.ops.triton.kernels.overlap import await_inputs

SOFTMAX, SIGMOID = tl.constexpr(0), tl.constexpr(1)  # as in `Scoring`


@triton.jit
def _best(merits, index, is_open):
    """Returns the lowest index that has its row's best open merit. This and `_own` work on
    integers, which a warp reduces in one instruction."""
    ranks = tl.where(is_open, ranks_of(merits), 0)
    is_best = is_open & (ranks == tl.max(ranks, 1, keep_dims=True))
    return tl.min(tl.where(is_best, index, merits.shape[1]), 1, keep_dims=True)


@triton.jit
def _own(x, is_holder):
    """Returns the one marked value of each row."""
    return from_bits(tl.sum(tl.where(is_holder, bits_of(x), 0), 1, keep_dims=True))


@triton.jit
def _keep_best_groups(
    merits, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BY: tl.constexpr
):
    group = tl.broadcast_to(expert // SIZE, merits.shape)
    totals = tl.zeros(merits.shape, tl.float32)  # of each expert's group
    for number in range(GROUPS):
        is_open = group == number
        for _ in tl.static_range(min(BY, SIZE)):
            holder = _best(merits, expert, is_open)
            totals = tl.where(group == number, totals + _own(merits, expert == holder), totals)
            is_open &= expert != holder
    totals, is_dropped = rankable(totals), group < GROUPS
    for _ in range(KEPT):
        is_dropped &= group != _best(totals, expert, is_dropped) // SIZE
    return tl.where(is_dropped, NEVER, merits)


@triton.jit
def _total(scores):
    runs = tl.reshape(scores, [scores.shape[0], scores.shape[1] // 64, 64])
    run = tl.arange(0, runs.shape[1])[None, :, None]
    lanes = tl.zeros([scores.shape[0], 64], tl.float32)
    for number in tl.static_range(runs.shape[1]):
        lanes += tl.sum(tl.where(run == number, runs, 0.0), 1)
    return fold(lanes)


@kernel
def route(
    logits,
    bias,
    gains,
    fixed,
    choices,
    weights,
    rows,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    PLACES: tl.constexpr,
    loads=None,
    real_rows=None,
):
    """RULE has the fields of a `RoutingRule`. C and PLACES cover the experts and the choices. With
    `loads`, it goes on to count the choices."""
    CHOSEN: tl.constexpr = RULE[0]
    counted = rows if real_rows is None else tl.load(real_rows)
    await_inputs()
    row = (tl.program_id(0) * R + tl.arange(0, R))[:, None]
    expert, place = tl.arange(0, C)[None, :], tl.arange(0, PLACES)[None, :]
    exists = tl.broadcast_to(expert < EXPERTS, [R, C])
    merits = tl.load(at(logits, tl.minimum(row, rows - 1), 0) + expert, exists, other=NEVER)
    if RULE[2] == SOFTMAX:
        scores = exp(merits - tl.max(merits, 1, keep_dims=True))
    elif RULE[2] == SIGMOID:
        scores = sigmoid(merits)
    else:
        scores = tl.sqrt(softplus(merits.to(tl.float64))).to(tl.float32)
    if bias is not None:
        merits = scores + tl.load(bias + expert, expert < EXPERTS, other=0.0)
    merits = rankable(merits)
    if RULE[5] < RULE[4]:
        merits = _keep_best_groups(merits, expert, EXPERTS // RULE[4], RULE[4], RULE[5], RULE[6])
    chosen, own = tl.zeros([R, PLACES], tl.int32), tl.zeros([R, PLACES], tl.float32)
    total, is_open = tl.full([R, 1], 1e-20, tl.float32), exists
    for number in range(CHOSEN):
        if fixed is None:
            holder = _best(merits, expert, is_open)
            is_open &= expert != holder
        else:
            holder = tl.load(at(fixed, row, 0) + number, row < rows, other=0.0).to(tl.int32)
        score = _own(scores, expert == holder)
        chosen = tl.where(place == number, holder, chosen)
        own = tl.where(place == number, score, own)
        total += score
    if RULE[1]:
        own = tl.div_rn(own, total)
    elif RULE[2] == SOFTMAX:
        own = tl.div_rn(own, _total(scores))
    own *= RULE[3]
    live = (row < rows) & (place < CHOSEN)
    if gains is not None:
        own *= tl.load(gains + chosen, live)
    tl.store(choices + row * CHOSEN + place, chosen, live)
    tl.store(weights + row * CHOSEN + place, own, live)
    if loads is not None:
        tl.atomic_add(loads + chosen, 1, live & (row < counted), sem="relaxed")


@kernel
def count_choices(choices, real_rows, loads, items, CHOSEN: tl.constexpr, C: tl.constexpr):
    await_inputs()
    item = tl.program_id(0) * C + tl.arange(0, C)
    live = item < items
    if real_rows is not None:
        live &= item < tl.load(real_rows) * CHOSEN
    tl.atomic_add(loads + tl.load(choices + item, live, other=0), 1, live, sem="relaxed")


@kernel
def sort_choices(
    choices, products, matrices, items, tiles, M: tl.constexpr, BINS: tl.constexpr, C: tl.constexpr
):
    """Divides the choices into tiles of M that have the same matrix. A program places one matrix's.
    `products` gets each tile's choices by their index, and `matrices` its matrix. -1 is padding,
    there and in `choices`."""
    await_inputs()
    matrix, lane, bins = tl.program_id(0), tl.arange(0, C), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for first in range(0, items, C):
        chosen = tl.load(choices + first + lane, first + lane < items, other=-1)
        counts += tl.histogram(tl.maximum(chosen, 0), BINS, mask=chosen >= 0)
    sizes = (counts + (M - 1)) // M
    tile = tl.sum(tl.where(bins < matrix, sizes, 0))
    end = tile + tl.sum(tl.where(bins == matrix, sizes, 0))
    if tile < end:
        placed = tile * M
        for first in range(0, items, C):
            is_own = tl.load(choices + first + lane, first + lane < items, other=-1) == matrix
            ones = is_own.to(tl.int32)
            tl.store(products + placed + tl.cumsum(ones, 0) - 1, first + lane, is_own)
            placed += tl.sum(ones)
        tl.store(products + placed + lane, -1, placed + lane < end * M)
    last = tl.where(matrix == tl.num_programs(0) - 1, tiles, end)
    for first in range(tile, last, C):
        own = first + lane
        tl.store(matrices + own, tl.where(own < end, matrix, -1), own < last)
