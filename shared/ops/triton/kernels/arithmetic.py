"""The functions of floats that docs/arithmetic.md defines.

Triton's own `/`, `exp` and `sqrt` are approximate in fp32, and the order of its sums is the
compiler's choice. So `tl.sum` is used only on integers, on two floats, or on one float and zeros.
"""

import triton
import triton.language as tl

ROUNDER = tl.constexpr(1.5 * 2**23)
ROUNDER_BITS = tl.constexpr(0x4B400000)
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x):
    return x.to(tl.float32, bitcast=True)


@triton.jit
def nearest(x):
    """Rounds floats of magnitude below 2^22 to int32, ties to even."""
    return bits_of(x + ROUNDER) - ROUNDER_BITS


@triton.jit
def exp(x):
    """As in csrc/simd.h."""
    clamped = tl.maximum(x, -87.0)
    shifted = clamped * 1.44269504 + ROUNDER
    n = shifted - ROUNDER
    r = tl.fma(n, 2.12194440e-4, tl.fma(n, -0.693359375, clamped))
    series = tl.fma(tl.fma(tl.fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = tl.fma(tl.fma(tl.fma(series, r, 0.5), r, 1.0), r, 1.0)
    return tl.where(x < -87.0, 0.0, series * from_bits((bits_of(shifted) + 127) << 23))


@triton.jit
def sigmoid(x):
    return tl.div_rn(1.0, exp(-tl.maximum(x, -87.0)) + 1.0)


@triton.jit
def activate(gate, up, F: tl.constexpr):
    """F has the numbers of an `Activation`, or is None for SiLU."""
    if F is None:
        result = gate * sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, F[2])
        up = tl.maximum(tl.minimum(up, F[2]), -F[2])
        result = gate * sigmoid(gate * (gate * F[1] * gate + F[0])) * (up + F[3])
    return result


@triton.jit
def chain(a, b, sums):
    """Adds a @ b to `sums`. Without tensor cores, Triton gives each output one accumulator, which
    takes the terms in ascending order and fused. `baton doctor` checks that on the GPU."""
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def fold(lanes):
    """Adds up [n, 64] in halves, as csrc/lane_sums.h does, and returns [n, 1]."""
    for level in tl.static_range(6):
        lanes = tl.sum(tl.reshape(lanes, [lanes.shape[0], 2, 32 >> level]), 1)
    return lanes


@triton.jit
def _butterflies(x, DISTANCE: tl.constexpr):
    pairs = tl.reshape(x, [x.shape[0] * x.shape[1] // (2 * DISTANCE), 2, DISTANCE])
    others = from_bits(tl.sum(bits_of(pairs), 1, keep_dims=True) - bits_of(pairs))
    is_second = tl.arange(0, 2)[None, :, None] == 1
    return tl.reshape(others + tl.where(is_second, -pairs, pairs), x.shape)


@triton.jit
def hadamard(x, SIZE: tl.constexpr):
    """Transforms each SIZE columns, as csrc/quantize.h does."""
    for level in tl.static_range(12):
        if (1 << level) < SIZE:
            x = _butterflies(x, 1 << level)
    return x


@triton.jit
def rankable(x):
    """Makes NaN rank with -inf, and -0 with 0."""
    return tl.where(x > NEVER, tl.where(x == 0.0, 0.0, x), NEVER)


@triton.jit
def ranks_of(x):
    """Returns unsigned integers in the order of some rankable floats."""
    bits = bits_of(x)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)
