"""The series in doubles of csrc/elementary.h."""

import triton
import triton.language as tl

ROUNDER = tl.constexpr(1.5 * 2**52)
LN2 = tl.constexpr(0.6931471805599453)
QUARTER_TURN = tl.constexpr(float.fromhex("0x1.921fb5p0"))
QUARTER_TURN_REST = tl.constexpr(float.fromhex("0x1.110b4611a6263p-26"))


@triton.jit
def exp(x):
    x = tl.minimum(tl.maximum(x, -700.0), 700.0)
    shifted = x * (1 / LN2) + ROUNDER
    r = x - (shifted - ROUNDER) * LN2
    series = tl.full(x.shape, 1, tl.float64)
    for k in tl.static_range(11, 0, -1):
        series = series * (r * (1 / k)) + 1.0
    power = (shifted.to(tl.int64, bitcast=True) + 1023) << 52
    return series * power.to(tl.float64, bitcast=True)


@triton.jit
def softplus(x):
    small = exp(-tl.abs(x))
    z = small / (small + 2.0)
    series = tl.zeros(x.shape, tl.float64)
    for k in tl.static_range(25, 0, -2):
        series = series * (z * z) + 2 / k
    return tl.maximum(x, 0.0) + series * z


@triton.jit
def cos_sin(angle):
    quarters = (angle * 0.6366197723675814 + ROUNDER) - ROUNDER
    r = (angle - quarters * QUARTER_TURN) - quarters * QUARTER_TURN_REST
    cos = tl.full(angle.shape, 1, tl.float64)
    sin = cos
    for k in tl.static_range(14, 0, -2):
        cos = 1.0 - cos * (r * r * (1 / (k * (k - 1))))
        sin = 1.0 - sin * (r * r * (1 / (k * (k + 1))))
    sin *= r
    quadrant = quarters.to(tl.int64)
    is_odd, is_opposite = (quadrant & 1) != 0, (quadrant & 2) != 0
    cos, sin = tl.where(is_odd, -sin, cos), tl.where(is_odd, cos, sin)
    return tl.where(is_opposite, -cos, cos), tl.where(is_opposite, -sin, sin)
