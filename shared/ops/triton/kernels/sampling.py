"""Sampling and logprobs, as in csrc/sampling.cpp. A program has one row of V logits.

Nothing is sorted. The tokens that can matter are listed, each with its weight and a key. Keys
differ, and a higher key means an earlier rank, so every cut is a bar that the kept keys reach.
Weights are added as integers, in units of 2^-32.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import NEVER, exp, rankable, ranks_of
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.overlap import await_inputs

UNITS = tl.constexpr(2.0**32)
RUN = tl.constexpr(512)  # listed tokens at a time
FEW = tl.constexpr(64)  # The best tokens are found sooner if at most so many are wanted.


@triton.jit
def _logits(own, token, V: tl.constexpr):
    return rankable(tl.load(own + token, token < V, other=NEVER))


@triton.jit
def _weights(logits, largest, factor):
    weights = exp((logits - largest) * factor)
    weights = tl.where(weights < 2.0**-9, (weights + 2.0**-9) - 2.0**-9, weights)
    return tl.where(weights > 0.0, weights, 0.0)  # A logit that is not a number weighs nothing.


@triton.jit
def _units(weights):
    return (weights * UNITS).to(tl.int64)


@triton.jit
def _survey(own, V: tl.constexpr, C: tl.constexpr):
    """Returns the largest logit, its first token, and a logit that FEW tokens reach."""
    lane = tl.arange(0, C)
    best, holders = tl.full([C], NEVER, tl.float32), lane
    for first in tl.range(0, V, C, loop_unroll_factor=8):
        logits = _logits(own, first + lane, V)
        holders = tl.where(logits > best, first + lane, holders)
        best = tl.maximum(best, logits)
    largest, floor = tl.max(best), tl.min(tl.max(tl.reshape(best, [FEW, C // FEW]), 1))
    return largest, tl.min(tl.where(best == largest, holders, V)), floor


@triton.jit
def _total(own, largest, factor, V: tl.constexpr, C: tl.constexpr):
    sums = tl.zeros([C], tl.int64)
    for first in range(0, V, C):
        sums += _units(_weights(_logits(own, first + tl.arange(0, C), V), largest, factor))
    return tl.sum(sums)


@triton.jit
def _list(
    own,
    keys,
    weights,
    largest,
    factor,
    floor,
    lightest,
    V: tl.constexpr,
    BITS: tl.constexpr,
    C: tl.constexpr,
):
    """Lists the tokens that reach the logit `floor` and the weight `lightest`, and counts them.
    A key is the logit's rank, followed by the token's BITS inverted."""
    count = tl.full([], 0, tl.int32)
    for first in range(0, V, C):
        token = first + tl.arange(0, C)
        logits = _logits(own, token, V)
        weight = _weights(logits, largest, factor)
        is_listed = (token < V) & (logits >= floor) & (weight >= lightest)
        place = count + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        key = (ranks_of(logits).to(tl.int64) << BITS) | (token ^ ((1 << BITS) - 1))
        tl.store(keys + place, key, is_listed)
        tl.store(weights + place, weight, is_listed)
        count += tl.sum(is_listed.to(tl.int32))
    tl.debug_barrier()  # Other threads read the list.
    return count


@triton.jit
def _token_of(key, BITS: tl.constexpr):
    return ((key & ((1 << BITS) - 1)) ^ ((1 << BITS) - 1)).to(tl.int32)


@triton.jit
def _passing(keys, weights, count, mark, BITS: tl.constexpr):
    """Walks the list in order of rank, and returns the key at which the sum of the weights passes
    `mark`, or 0 if it never does. Without `weights`, each token counts as 1. The key is found four
    bits at a time."""
    DIGITS: tl.constexpr = (32 + BITS + 3) // 4
    bar, lane = tl.full([], 0, tl.int64), tl.arange(0, RUN)[None, :]
    steps = tl.arange(0, 16).to(tl.int64) << (4 * DIGITS - 4)
    for _ in range(DIGITS):
        bars, sums = bar + steps, tl.zeros([16], tl.int64)
        for first in range(0, count, RUN):
            place = first + lane
            live = place < count
            reaches = tl.load(keys + place, live, other=-1) >= bars[:, None]
            if weights is None:
                sums += tl.sum(reaches.to(tl.int32), 1)
            else:
                units = _units(tl.load(weights + place, live, other=0.0))
                sums += tl.sum(tl.where(reaches, units, 0), 1)
        bar = tl.max(tl.where(sums > mark, bars, bar))
        steps >>= 4
    return bar


@triton.jit
def _kept(keys, weights, count, bar, least):
    """Returns the weight of the keys that reach `bar`, and the lowest bar that also cuts off every
    token that weighs less than `least`."""
    sums, bars = tl.zeros([RUN], tl.int64), tl.zeros([RUN], tl.int64) + bar
    for first in range(0, count, RUN):
        place = first + tl.arange(0, RUN)
        key = tl.load(keys + place, place < count, other=-1)
        weight = tl.load(weights + place, place < count, other=0.0)
        sums += tl.where(key >= bar, _units(weight), 0)
        bars = tl.maximum(bars, tl.where(weight < least, key + 1, 0))
    return tl.sum(sums), tl.max(bars)


@triton.jit
def _share(share, total):
    return share * total.to(tl.float64)


@triton.jit
def _draw_from_all(own, largest, factor, uniform, V: tl.constexpr, C: tl.constexpr):
    """Returns V or more if no token has a weight."""
    left = _share(uniform, _total(own, largest, factor, V, C)).to(tl.int64)
    passed = tl.zeros([C], tl.int32)
    for first in range(0, V, C):
        units = _units(_weights(_logits(own, first + tl.arange(0, C), V), largest, factor))
        passed += (tl.cumsum(units, 0) <= left).to(tl.int32)
        left -= tl.sum(units)
    return tl.sum(passed)


@triton.jit
def _draw_by_rank(
    own, keys, weights, largest, floor, draw, V: tl.constexpr, BITS: tl.constexpr, C: tl.constexpr
):
    """Returns V if no token has a weight."""
    factor, top_k, top_p, min_p, uniform = draw
    total, bar = tl.full([], 0, tl.int64), tl.full([], 0, tl.int64)
    lightest = tl.full([], 1 / UNITS, tl.float64)
    if top_k <= 0:
        total = _total(own, largest, factor, V, C)
        negligible = _share(0.99 * (1.0 - top_p), total) * (1 / UNITS) / V
        lightest = tl.maximum(tl.maximum(negligible, min_p), lightest)
    floor = tl.where((top_k > 0) & (top_k <= FEW), floor, NEVER)
    count = _list(own, keys, weights, largest, factor, floor, lightest.to(tl.float32), V, BITS, C)
    if top_k > 0:
        bar = _passing(keys, None, count, top_k - 1, BITS)
        total, bar = _kept(keys, weights, count, bar, min_p.to(tl.float32))
    if top_p < 1.0:
        enough = _share(top_p, total)
        short = enough.to(tl.int64)
        short -= (short.to(tl.float64) == enough).to(tl.int64)  # the largest sum that is too small
        bar = tl.maximum(bar, _passing(keys, weights, count, short, BITS))
    mass = _kept(keys, weights, count, bar, 0.0)[0]
    key = _passing(keys, weights, count, _share(uniform, mass).to(tl.int64), BITS)
    return tl.where(mass > 0, _token_of(key, BITS), V)


@kernel
def sample(
    logits, draws, keys, weights, tokens, V: tl.constexpr, BITS: tl.constexpr, C: tl.constexpr
):
    """`draws` has a `Draw` for each row, in doubles. `keys` and `weights` have room for V tokens of
    each row, and are absent if no draw cuts the vocabulary."""
    await_inputs()
    row = tl.program_id(0)
    own, draw = at(logits, row, 0), at(draws, row, 0)
    largest, likeliest, floor = _survey(own, V, C)
    temperature, top_k = tl.load(draw), tl.minimum(tl.load(draw + 1), V).to(tl.int32)
    top_p, min_p, uniform = tl.load(draw + 2), tl.load(draw + 3), tl.load(draw + 4)
    token = likeliest
    if temperature != 0.0:
        factor = (1.0 / temperature).to(tl.float32)
        if (top_k <= 0) & (top_p >= 1.0) & (min_p <= 0.0):
            token = _draw_from_all(own, largest, factor, uniform, V, C)
        elif keys is not None:
            settings = factor, top_k, top_p, min_p, uniform
            token = _draw_by_rank(
                own, at(keys, row, 0), at(weights, row, 0), largest, floor, settings, V, BITS, C
            )
    tl.store(tokens + row, tl.where(token < V, token, likeliest))


@kernel
def likeliest_tokens(
    logits, keys, weights, out, token, top, V: tl.constexpr, BITS: tl.constexpr, C: tl.constexpr
):
    """Fills `out` with doubles: the sum of all weights, the largest logit and that of `token`, and
    then the `top` likeliest tokens in order of id, each followed by its logit."""
    await_inputs()
    largest, _, floor = _survey(logits, V, C)
    tl.store(out, _total(logits, largest, 1.0, V, C).to(tl.float64) * (1 / UNITS))
    tl.store(out + 1, largest.to(tl.float64))
    tl.store(out + 2, tl.load(logits + token).to(tl.float64))
    if top > 0:
        floor = tl.where(top <= FEW, floor, NEVER)
        count = _list(logits, keys, weights, largest, 1.0, floor, 0.0, V, BITS, C)
        bar, pairs = _passing(keys, None, count, top - 1, BITS), out + 3
        for first in range(0, count, RUN):
            place = first + tl.arange(0, RUN)
            key = tl.load(keys + place, place < count, other=-1)
            is_kept, own = key >= bar, _token_of(key, BITS)
            pair = pairs + 2 * (tl.cumsum(is_kept.to(tl.int32), 0) - 1)
            tl.store(pair, own.to(tl.float64), is_kept)
            tl.store(pair + 1, _logits(logits, own, V).to(tl.float64), is_kept)
            pairs += 2 * tl.sum(is_kept.to(tl.int32))
