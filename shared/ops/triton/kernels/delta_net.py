"""The gated delta net of csrc/delta_net.cpp. Only the rule itself goes token by token.

SHAPE has the fields of a `DeltaNetShape`. `inputs` are the views of q, k and v. `segments` and
`segment_starts` are the batch's, except that a segment is (first row, end row, source, target).
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels import elementary
from baton.shared.ops.triton.kernels.arithmetic import chain, sigmoid
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.overlap import await_inputs

STRIP = tl.constexpr(32)


@triton.jit
def _input(x, history, row, first_row, head, column, live, source, SHAPE: tl.constexpr):
    """Returns a row's inputs. Those of rows before `first_row` are in the history."""
    CHANNELS: tl.constexpr = 2 * SHAPE[0] + SHAPE[1] * SHAPE[2]
    is_old = row < first_row
    old = history + (row - first_row + (SHAPE[3] - 1)) * CHANNELS + column
    new = tl.load(at(x, row, head) + column, live & ~is_old, other=0.0)
    return tl.where(is_old, tl.load(old, live & is_old & (source >= 0), other=0.0), new)


@triton.jit
def _scaled_to(x, LENGTH: tl.constexpr):
    """Scales each row to LENGTH, as `scale_to_length` in csrc/delta_net.cpp does. The sums are
    products with matrices of zeros and ones, because only `chain` has a fixed order."""
    column, lane = tl.arange(0, x.shape[1])[:, None], tl.arange(0, 16)[None, :]
    squares = tl.zeros([x.shape[0], 16], tl.float32)
    squares = chain(x * x, (column % 16 == lane).to(tl.float32), squares)
    sums = tl.full(squares.shape, 1e-6, tl.float32)
    sums = chain(squares, tl.full([16, 16], 1, tl.float32), sums)
    return x * tl.div_rn(LENGTH, tl.sqrt_rn(tl.max(sums, 1, keep_dims=True)))


@kernel
def convolve(
    x,
    taps,
    states,
    first_rows,
    sources,
    out,
    rows,
    SHAPE: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    """Convolves the WIDTH channels from FIRST on, and scales them to LENGTH if that is given.
    `first_rows` and `sources` say for each row where its sequence begins, and from which state."""
    await_inputs()
    row, head = (tl.program_id(0) * R + tl.arange(0, R))[:, None], tl.program_id(1)
    column = (tl.program_id(2) * C + tl.arange(0, C))[None, :]
    live = (row < rows) & (column < WIDTH)
    first_row = tl.load(first_rows + row, row < rows, other=0)
    source = tl.load(sources + row, row < rows, other=-1)
    history, total = at(states, source, head) + FIRST, tl.zeros([R, C], tl.float32)
    TAPS: tl.constexpr = SHAPE[3]
    for tap in tl.static_range(TAPS):
        earlier = row - (SHAPE[3] - 1 - tap)
        value = _input(x, history, earlier, first_row, head, column, live, source, SHAPE)
        weight = tl.load(at(taps, head, tap) + FIRST + column, column < WIDTH, other=0.0)
        total = tl.fma(value, weight, total)
    total *= sigmoid(total)
    if LENGTH is not None:
        total = _scaled_to(total, LENGTH)
    tl.store(at(out, row, head) + FIRST + column, total, live)


@kernel
def controls(
    strengths,
    times,
    rates,
    time_biases,
    out,
    items,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    C: tl.constexpr,
):
    """Writes a decay and a strength for each value head of each row."""
    await_inputs()
    item = tl.program_id(0) * C + tl.arange(0, C)
    row, own, live = item // (HEADS * RATIO), item % (HEADS * RATIO), item < items
    time = tl.load(at(times, row, own // RATIO) + own % RATIO, live, other=0.0).to(tl.float64)
    time = elementary.softplus(time + tl.load(time_biases + own).to(tl.float64))
    decay = elementary.exp(time * tl.load(rates + own).to(tl.float64))
    strength = tl.load(at(strengths, row, own // RATIO) + own % RATIO, live, other=0.0)
    tl.store(out + 2 * item, decay.to(tl.float32), live)
    tl.store(out + 2 * item + 1, sigmoid(strength), live)


@triton.jit
def _segment(segments, number):
    own = segments + 4 * number
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


@kernel
def keep_history(
    q, k, v, states, segments, segment_starts, SHAPE: tl.constexpr, T: tl.constexpr, C: tl.constexpr
):
    """Leaves each segment's last inputs in its target. A program has C channels of one sequence."""
    DIM: tl.constexpr = SHAPE[0]
    CHANNELS: tl.constexpr = 2 * DIM + SHAPE[1] * SHAPE[2]
    await_inputs()
    sequence, head = tl.program_id(0), tl.program_id(1)
    tap, channel = tl.arange(0, T)[:, None], (tl.program_id(2) * C + tl.arange(0, C))[None, :]
    live, part = (tap < SHAPE[3] - 1) & (channel < CHANNELS), tl.minimum(channel // DIM, 2)
    for number in range(tl.load(segment_starts + sequence), tl.load(segment_starts + sequence + 1)):
        first_row, end_row, source, target = _segment(segments, number)
        row, kept = end_row - (SHAPE[3] - 1) + tap, tl.zeros([T, C], tl.float32)
        for each in tl.static_range(3):
            history, column = at(states, source, head) + each * DIM, channel - each * DIM
            mask = live & (part == each)
            inputs = q if each == 0 else k if each == 1 else v
            own = _input(inputs, history, row, first_row, head, column, mask, source, SHAPE)
            kept = tl.where(mask, own, kept)
        tl.debug_barrier()  # The target may be the source, and may be the next segment's.
        tl.store(at(states, target, head) + tap * CHANNELS + channel, kept, live)
        tl.debug_barrier()


@kernel
def delta_rule(
    mixed, rates, states, segments, segment_starts, out, SHAPE: tl.constexpr, C: tl.constexpr
):
    """A program keeps one strip of one sequence's state in its registers. `rates` is a view of what
    `controls` wrote."""
    DIM: tl.constexpr = SHAPE[0]
    HISTORY: tl.constexpr = (SHAPE[3] - 1) * (2 * DIM + SHAPE[1] * SHAPE[2])
    await_inputs()
    sequence, head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * STRIP
    down, across = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    column, nothing = tl.arange(0, STRIP)[None, :], tl.zeros([1, STRIP], tl.float32)
    cell = HISTORY + first * DIM + down * STRIP + column
    for number in range(tl.load(segment_starts + sequence), tl.load(segment_starts + sequence + 1)):
        first_row, end_row, source, target = _segment(segments, number)
        state = tl.load(at(states, source, head) + cell, (down < DIM) & (source >= 0), other=0.0)
        for row in range(first_row, end_row):
            own, control = at(mixed, row, head), at(rates, row, head) + first // SHAPE[1] * 2
            decay, strength = tl.load(control), tl.load(control + 1)
            recalled = chain(tl.load(own + DIM + across, across < DIM, other=0.0), state, nothing)
            change = (tl.load(own + 2 * DIM + first + column) - recalled * decay) * strength
            state = tl.fma(change, tl.load(own + DIM + down, down < DIM, other=0.0), state * decay)
            result = chain(tl.load(own + across, across < DIM, other=0.0), state, nothing)
            tl.store(at(out, row, head) + first + column, result)
        tl.debug_barrier()
        tl.store(at(states, target, head) + cell, state, down < DIM)
        tl.debug_barrier()
