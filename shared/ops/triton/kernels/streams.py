"""Hyper-connections, as in csrc/streams.cpp."""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import NEVER, exp, sigmoid
from baton.shared.ops.triton.kernels.common import at, cells, kernel
from baton.shared.ops.triton.kernels.overlap import await_inputs


@triton.jit
def _normalized(square, index, exists, AXIS: tl.constexpr, N: tl.constexpr, EPSILON: tl.constexpr):
    """Divides each line along an axis by its sum. `index` counts along that axis."""
    total = tl.sum(tl.where(index == 0, square, 0.0), AXIS, keep_dims=True)
    for i in tl.static_range(1, N):
        total += tl.sum(tl.where(index == i, square, 0.0), AXIS, keep_dims=True)
    return tl.where(exists, tl.div_rn(square, total + EPSILON), 0.0)


@triton.jit
def _logits(logits, scale, biases, row, column, mask, rows):
    own = tl.load(at(logits, row, 0) + column, mask & (row < rows), other=0.0)
    return own * tl.load(scale) + tl.load(biases + column, mask, other=0.0)


@kernel
def stream_weights(
    logits,
    scales,
    biases,
    out,
    rows,
    N: tl.constexpr,
    ROUNDS: tl.constexpr,
    EPSILON: tl.constexpr,
    MIXES: tl.constexpr,
    R: tl.constexpr,
    SIDE: tl.constexpr,
):
    """Unless it MIXES, a connection only reads."""
    await_inputs()
    row = (tl.program_id(0) * R + tl.arange(0, R))[:, None, None]
    source, to = tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]
    reads = sigmoid(_logits(logits, scales, biases, row, to, to < N, rows)) + EPSILON
    tl.store(at(out, row, 0) + to, reads, (row < rows) & (to < N))
    if MIXES:
        writes = sigmoid(_logits(logits, scales + 1, biases, row, to + N, to < N, rows)) * 2.0
        tl.store(at(out, row, 0) + N + to, writes, (row < rows) & (to < N))
        column, exists = (source + 2) * N + to, (source < N) & (to < N)
        square = _logits(logits, scales + 2, biases, row, column, exists, rows)
        square = exp(square - tl.max(tl.where(to < N, square, NEVER), 2, keep_dims=True))
        square = _normalized(square, to, exists, 2, N, 0.0) + EPSILON
        for number in range(ROUNDS):
            if number > 0:
                square = _normalized(square, to, exists, 2, N, EPSILON)
            square = _normalized(square, source, exists, 1, N, EPSILON)
        tl.store(at(out, row, 0) + column, square, (row < rows) & exists)


@kernel
def mix_streams(streams, y, weights, out, items, TILE: tl.constexpr):
    N: tl.constexpr = TILE[0]
    await_inputs()
    row, to, column, live = cells(items, N, TILE[1], TILE[2], TILE[3])
    own, exists = at(weights, row, 0) + to, row * N < items
    total = tl.load(at(y, row, 0) + column, live) * tl.load(own + N, exists)
    for source in tl.static_range(N):
        weight = tl.load(own + (2 + source) * N, exists)
        total += tl.load(at(streams, row, source) + column, live) * weight
    tl.store(at(out, row, to) + column, total, live)
