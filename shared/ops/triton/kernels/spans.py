"""Attention to one span of keys. Its result is a top, a total and values.

docs/arithmetic.md defines it for an int8 cache. A cache of floats has the same spans, so its
bits do not depend on the batch either. Scores are in powers of two.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import NEVER, ROUNDER, bits_of, from_bits, nearest
from baton.shared.ops.triton.kernels.common import COMPILED
from baton.shared.ops.triton.kernels.keys import columns, find

SPAN = tl.constexpr(256)
TOP_WEIGHT = tl.constexpr(2.0**20)
LEVEL_RUN = tl.constexpr(64)  # keys whose weights share a scale in int8
THREADS = tl.constexpr(256)  # the most that a program has


@triton.jit
def _weight_of(x):
    """Approximates TOP_WEIGHT * 2^x, as `weight_of` in csrc/int8_span.h does."""
    shifted = x + ROUNDER
    fraction = x - (shifted - ROUNDER)
    series = tl.fma(fraction, 0.0550089 * TOP_WEIGHT, 0.242211 * TOP_WEIGHT)
    series = tl.fma(tl.fma(series, fraction, 0.693283 * TOP_WEIGHT), fraction, TOP_WEIGHT)
    return tl.where(x >= -40.0, from_bits(bits_of(series) + (bits_of(shifted) << 23)), 0.0)


@triton.jit
def _exp2(x):
    """`tl.exp2` would spend three more instructions on denormals."""
    if COMPILED:
        y = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    else:
        y = tl.exp2(x)
    return y


@triton.jit
def _run(queries, source, start, PLAN: tl.constexpr):
    """Returns the scores of a run of keys, their values, and a scale: the values' in int8, and in
    floats the one that the scores still lack. Every query sees the keys of the `shared` range."""
    q, q_tail, scale, tail_scale, first, limit, shared_first, shared_limit = queries
    RUN: tl.constexpr = PLAN.run
    number = start + tl.arange(0, RUN)
    starts, words, live = find(source, number, PLAN)
    if PLAN.latent and PLAN.window > 0 and PLAN.width % 16 == 0 and PLAN.tail % 16 == 0:
        starts = tl.multiple_of(starts, 16)  # The choice between two caches hides that.
    keys = columns(starts, live, PLAN.width, q.shape[1])
    values = keys if PLAN.latent else columns(starts + PLAN.width, live, PLAN.width, q.shape[1])
    if PLAN.tail > 0:
        tails = tl.trans(columns(starts + PLAN.width, live, PLAN.tail, q_tail.shape[1]))
    if q.dtype == tl.int8:
        # The compiler would repeat a smaller load, with its look-ups, in each thread that uses it.
        copies = tl.zeros([1, THREADS // RUN], tl.int32)
        word = tl.max(tl.load(words[:, None] + copies, live[:, None], other=0), 1)[None, :]
        key_scales, second_scales = from_bits(word << 16), from_bits(word & -0x10000)
        scores = tl.dot(q, tl.trans(keys), out_dtype=tl.int32).to(tl.float32) * key_scales * scale
        if PLAN.tail > 0:
            products = tl.dot(q_tail, tails, out_dtype=tl.int32).to(tl.float32)
            scores += products * second_scales * tail_scale
        scale = key_scales if PLAN.latent else second_scales
    else:
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if PLAN.tail > 0:
            scores = tl.dot(q_tail, tails, scores, input_precision="ieee")
    if PLAN.picks > 0:
        scores = tl.where(live[None, :], scores, NEVER)
    elif (start < shared_first) | (start + RUN > shared_limit):
        scores = tl.where((number[None, :] >= first) & (number[None, :] < limit), scores, NEVER)
    return scores, values, scale


@triton.jit
def _levels(weights):
    """Rounds runs of weights, which lie along the last axis. Returns floats that hold the levels in
    their low bits, and each run's scale."""
    scale = tl.maximum(tl.max(weights, -1, keep_dims=True), 2.0**-100) * (1 / 127)
    return weights * tl.div_rn(1.0, scale) + ROUNDER, scale


@triton.jit
def _exact_product(levels, values, PLAN: tl.constexpr):
    if PLAN.widens:
        product = tl.dot((levels - ROUNDER).to(tl.bfloat16), values.to(tl.float32).to(tl.bfloat16))
    else:
        product = tl.dot(bits_of(levels).to(tl.int8), values, out_dtype=tl.int32).to(tl.float32)
    return product


@triton.jit
def _at_once(queries, source, start, PLAN: tl.constexpr):
    """Computes a span in int8 for so few queries that its scores fit the registers."""
    M: tl.constexpr = queries[0].shape[0]
    RUNS: tl.constexpr = SPAN // LEVEL_RUN
    scores, values, scales = _run(queries, source, start, PLAN)
    top, sums = tl.max(scores, 1, keep_dims=True), tl.zeros(queries[0].shape, tl.float32)
    weights = _weight_of(scores - top)
    total = tl.sum(nearest(weights), 1, keep_dims=True).to(tl.float32)
    levels, scale = _levels(tl.reshape(weights * scales, [M, RUNS, LEVEL_RUN]))
    levels, scale = tl.reshape(levels, [M, SPAN]), tl.reshape(scale, [M, RUNS])
    for run in tl.static_range(RUNS):  # Triton has no slices, so other runs' levels are zeroed.
        own = tl.where(tl.arange(0, SPAN)[None, :] // LEVEL_RUN == run, levels, ROUNDER)
        factor = tl.max(tl.where(tl.arange(0, RUNS)[None, :] == run, scale, 0.0), 1)
        sums = tl.fma(_exact_product(own, values, PLAN), factor[:, None], sums)
    return top, total, sums


@triton.jit
def _by_runs(queries, source, start, end, PLAN: tl.constexpr):
    M: tl.constexpr = queries[0].shape[0]
    RUN: tl.constexpr = PLAN.run
    STAGES: tl.constexpr = PLAN.stages
    top, sums = tl.full([M, 1], NEVER, tl.float32), tl.zeros(queries[0].shape, tl.float32)
    if queries[0].dtype == tl.int8:
        # The scores are computed twice, because the weights need the span's top.
        for run in tl.range(start, end, RUN, num_stages=STAGES):
            top = tl.maximum(top, tl.max(_run(queries, source, run, PLAN)[0], 1, keep_dims=True))
        count = tl.zeros([M, 1], tl.int32)
        for run in tl.range(start, end, RUN, num_stages=STAGES):
            scores, values, scales = _run(queries, source, run, PLAN)
            weights = _weight_of(scores - top)
            count += tl.sum(nearest(weights), 1, keep_dims=True)
            levels, scale = _levels(weights * scales)
            sums = tl.fma(_exact_product(levels, values, PLAN), scale, sums)
        total = count.to(tl.float32)
    else:
        total = tl.zeros([M, 1], tl.float32)
        for run in range(start, end, RUN):
            scores, values, scale = _run(queries, source, run, PLAN)
            higher = tl.maximum(top, tl.max(scores, 1, keep_dims=True) * scale)
            kept = tl.where(higher == top, 1.0, _exp2(top - higher))
            weights = _exp2(tl.fma(scores, scale, tl.where(higher == NEVER, 0.0, -higher)))
            # A sum of integers does not depend on how the compiler spreads it over threads.
            # Adding 2 leaves a weight in the low bits, and the high bits of every four cancel.
            count = tl.sum(bits_of(weights + 2.0), 1, keep_dims=True)
            top, total = higher, total * kept + count.to(tl.float32) * 2.0**-22
            sums = tl.dot(weights.to(values.dtype), values, sums * kept, input_precision="ieee")
    return top, total, sums


@triton.jit
def span_result(queries, source, span, PLAN: tl.constexpr):
    start, first_key, key_limit = span * SPAN, source[6], source[7]
    if PLAN.run == SPAN:
        top, total, values = _at_once(queries, source, start, PLAN)
    else:
        end = tl.minimum(start + SPAN, key_limit)
        start = tl.maximum(start, first_key // PLAN.run * PLAN.run)
        top, total, values = _by_runs(queries, source, start, end, PLAN)
    return top, total, values
