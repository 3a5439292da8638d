"""Light kernels in which a row's result depends on that row alone. TILE has the arguments of
`cells`: parts, width, and a program's items and columns."""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import activate, fold, sigmoid
from baton.shared.ops.triton.kernels.common import at, cells, kernel
from baton.shared.ops.triton.kernels.elementary import cos_sin
from baton.shared.ops.triton.kernels.overlap import await_inputs
from baton.shared.ops.triton.kernels.quantize import store_rounded


@kernel
def take_rows(x, sources, out, items, TILE: tl.constexpr, SCALE: tl.constexpr):
    """out[row] = SCALE * x[sources[row]], in the type of `out`."""
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    source = row if sources is None else tl.load(sources + row, row * TILE[0] < items, other=0)
    values = tl.load(at(x, source, part) + column, live).to(tl.float32)
    tl.store(at(out, row, part) + column, values * SCALE, live)


@kernel
def reorder(x, orders, choices, sources, out, items, TILE: tl.constexpr):
    """Puts each product's inputs in the order of its matrix's columns, as in csrc/matmul.cpp."""
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    exists = row * TILE[0] < items
    source = row if sources is None else tl.load(sources + row, exists, other=0)
    matrix = part if choices is None else tl.load(choices + row * TILE[0] + part, exists, other=0)
    order = tl.load(orders + tl.maximum(matrix, 0) * TILE[1] + column, live, other=0)
    tl.store(at(out, row, part) + column, tl.load(at(x, source, part) + order, live), live)


@kernel
def concat(first, second, out, items, TILE: tl.constexpr, CUT: tl.constexpr):
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    left = tl.load(at(first, row, part) + column, live & (column < CUT))
    right = tl.load(at(second, row, part) + (column - CUT), live & (column >= CUT))
    tl.store(at(out, row, part) + column, tl.where(column < CUT, left, right), live)


@kernel
def add(x, y, factor, out, items, TILE: tl.constexpr):
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    total = tl.load(at(x, row, part) + column, live) + tl.load(at(y, row, part) + column, live)
    if factor is not None:
        total *= tl.load(factor)
    tl.store(at(out, row, part) + column, total, live)


@kernel
def soft_cap(x, items, TILE: tl.constexpr, CAP: tl.constexpr):
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    own = at(x, row, part) + column
    tl.store(own, (sigmoid(tl.load(own, live) * tl.div_rn(2.0, CAP)) * 2.0 - 1.0) * CAP, live)


@kernel
def gate(gates, ups, out, items, TILE: tl.constexpr, F: tl.constexpr):
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    own = tl.load(at(gates, row, part) + column, live)
    up = tl.load(at(ups, row, part) + column, live)
    tl.store(at(out, row, part) + column, activate(own, up, F), live)


@kernel
def sigmoid_gate(gates, x, out, items, TILE: tl.constexpr, STEP: tl.constexpr):
    """STEP is 0 if a part has one gate for all its values."""
    await_inputs()
    row, part, column, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    own = sigmoid(tl.load(at(gates, row, part) + column * STEP, live))
    tl.store(at(out, row, part) + column, own * tl.load(at(x, row, part) + column, live), live)


@triton.jit
def _mean(starts, exists, centre, WIDTH: tl.constexpr, SQUARED: tl.constexpr):
    lane = tl.arange(0, 64)[None, :]
    sums = tl.zeros([starts.shape[0], 64], tl.float32)
    for first in tl.range(0, WIDTH, 64, loop_unroll_factor=32):
        live = exists & (first + lane < WIDTH)
        term = tl.where(live, tl.load(starts + first + lane, live) - centre, 0.0)
        sums += term * term if SQUARED else term
    return tl.div_rn(fold(sums), WIDTH * 1.0)


@triton.jit
def _normalized(starts, column, live, mean, factor, weights, bias, WIDTH: tl.constexpr):
    y = (tl.load(starts + column, live) - mean) * factor * weights
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH)
    return y


@kernel
def norm(
    x,
    weight,
    bias,
    out,
    items,
    TILE: tl.constexpr,
    EPSILON: tl.constexpr,
    CENTERED: tl.constexpr,
    angles=None,
    PAIRS: tl.constexpr = 0,
    values=None,
    scales=None,
    sums=None,
    ROUNDING: tl.constexpr = None,
):
    """Each program of a wide row adds up the whole row, and writes its own columns. With `angles`
    it goes on to `rotate` the first PAIRS pairs, and with `values` to round the result."""
    WIDTH: tl.constexpr = TILE[1]
    row, part, column, live = cells(items, TILE[0], WIDTH, TILE[2], TILE[3])
    starts, exists = at(x, row, part), row * TILE[0] < items
    weights = tl.load(weight + column, column < WIDTH)
    if angles is not None:
        turns, partner = live & (column < 2 * PAIRS), (column + PAIRS) % (2 * PAIRS)
        other_weights = tl.load(weight + partner, partner < WIDTH)
    await_inputs()
    mean = _mean(starts, exists, 0.0, WIDTH, False) if CENTERED else 0.0
    factor = tl.div_rn(1.0, tl.sqrt_rn(_mean(starts, exists, mean, WIDTH, True) + EPSILON))
    y = _normalized(starts, column, live, mean, factor, weights, bias, WIDTH)
    if angles is not None:
        other = _normalized(starts, partner, turns, mean, factor, other_weights, bias, WIDTH)
        cosines = at(angles, row, 0) + column % PAIRS
        other *= tl.load(cosines + PAIRS, turns) * tl.where(column < PAIRS, -1.0, 1.0)
        y = tl.where(turns, y * tl.load(cosines, turns) + other, y)
    tl.store(at(out, row, part) + column, y, live)
    first = (row * TILE[0] + part).to(tl.int64) * WIDTH + tl.program_id(1) * y.shape[1]
    store_rounded(y, first, exists, values, scales, sums, WIDTH, ROUNDING)


@kernel
def rotary_angles(
    positions,
    frequencies,
    out,
    items,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    OFFSET: tl.constexpr,
):
    await_inputs()
    row, _, pair, live = cells(items, 1, TILE[1], TILE[2], TILE[3])
    position = (tl.load(positions + row, row < items, other=0) + OFFSET).to(tl.float32)
    angle = position * tl.load(frequencies + pair, pair < TILE[1], other=0.0)
    cos, sin = cos_sin(angle.to(tl.float64))
    tl.store(at(out, row, 0) + pair, (cos * SCALE).to(tl.float32), live)
    tl.store(at(out, row, 0) + TILE[1] + pair, (sin * SCALE).to(tl.float32), live)


@kernel
def rotate(x, angles, items, TILE: tl.constexpr, INTERLEAVED: tl.constexpr):
    await_inputs()
    row, part, pair, live = cells(items, TILE[0], TILE[1], TILE[2], TILE[3])
    first = at(x, row, part) + pair * (2 if INTERLEAVED else 1)
    second = first + (1 if INTERLEAVED else TILE[1])
    cos = tl.load(at(angles, row, 0) + pair, live)
    sin = tl.load(at(angles, row, 0) + TILE[1] + pair, live)
    a, b = tl.load(first, live), tl.load(second, live)
    tl.store(first, a * cos - b * sin, live)
    tl.store(second, b * cos + a * sin, live)


@kernel
def combine(
    x, weights, residual, out, items, TILE: tl.constexpr, CHOSEN: tl.constexpr, SCALE: tl.constexpr
):
    await_inputs()
    row, _, column, live = cells(items, 1, TILE[1], TILE[2], TILE[3])
    total = tl.zeros(live.shape, tl.float32)
    for part in tl.static_range(CHOSEN):
        weight = tl.load(at(weights, row, 0) + part, row < items)
        total = tl.fma(tl.load(at(x, row, part) + column, live), weight, total)
    total *= SCALE
    if residual is not None:
        total += tl.load(at(residual, row, 0) + column, live)
    tl.store(at(out, row, 0) + column, total, live)
