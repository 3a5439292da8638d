"""Multiplies rows by a stack of matrices. `matmul` in csrc/matmul.cpp defines the result.

The weights are the left operand and the tokens the right one. Tensor cores want 64 rows on the left
but take few columns on the right, so one token uses the same instruction as thousands do.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import activate, chain
from baton.shared.ops.triton.kernels.codes import float_scaled, integer_scaled
from baton.shared.ops.triton.kernels.common import at, kernel


@triton.jit
def _operands(weights, x, first, done, SIZE: tl.constexpr, STEP: tl.constexpr, WHOLE: tl.constexpr):
    """Loads STEP inputs of the run of SIZE that begins at `first`, of which some are `done`."""
    k = done + tl.arange(0, STEP)
    left, right = weights[:, None] + first + k[None, :], x[None, :] + first + k[:, None]
    if WHOLE:
        w, own = tl.load(left), tl.load(right)
    else:
        w = tl.load(left, k[None, :] < SIZE, other=0)
        own = tl.load(right, k[:, None] < SIZE, other=0)
    return w, own


@triton.jit
def _floats(out, weights, x, K: tl.constexpr, STEP: tl.constexpr):
    # The compiler would start a lone product from the bias or the residual, instead of adding that
    # afterwards. So there are always two steps, even if the second is empty.
    for done in range(0, max(K, 2 * STEP), STEP):
        w, own = _operands(weights, x, 0, done, K, STEP, K % STEP == 0 and K > STEP)
        if w.dtype == tl.bfloat16:
            out = tl.dot(w, own.to(tl.bfloat16), out)
        else:
            out = chain(w.to(tl.float32), own, out)
    return out


@triton.jit
def _int8(
    out,
    weights,
    scales,
    x,
    x_scales,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
):
    for group in tl.range(0, K // GROUP, num_stages=STAGES):
        if GROUP <= STEP:
            w, own = _operands(weights, x, group * GROUP, 0, GROUP, STEP, GROUP == STEP)
            sums = tl.dot(w, own, out_dtype=tl.int32)
        else:
            sums = tl.zeros(out.shape, tl.int32)
            for done in range(0, GROUP, STEP):
                w, own = _operands(weights, x, group * GROUP, done, GROUP, STEP, GROUP % STEP == 0)
                sums = tl.dot(w, own, sums, out_dtype=tl.int32)
        scaled = sums.to(tl.float32) * tl.load(scales + group * 64)[:, None]
        out = tl.fma(scaled, tl.load(x_scales + group)[None, :], out)
    return out


@kernel
def matmul(
    x,
    x_scales,
    x_sums,
    weights,
    scales,
    bias,
    products,
    matrices,
    sources,
    residual,
    out,
    rows,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    F: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    CODES: tl.constexpr,
    INTEGER_SCALING: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program multiplies M products, each of which is one part of a row, by N rows of a matrix.

    `products` and `matrices` come from `sort_choices`. With `matrices` alone, each product has a
    program and a matrix of its own. With neither, a part is its matrix's number.
    """
    tile, m = tl.program_id(1), tl.arange(0, M)
    if matrices is None:
        matrix = tl.program_id(2)
        live = tile * M + m < rows
        row, part = tl.where(live, tile * M + m, 0), matrix + m * 0
    else:
        matrix = tl.load(matrices + tile)
        if matrix < 0:
            return
        product = (
            tl.where(m == 0, tile, -1) if products is None else tl.load(products + tile * M + m)
        )
        live = product >= 0
        row, part = tl.maximum(product, 0) // PARTS, tl.maximum(product, 0) % PARTS
    source = row if sources is None else tl.load(sources + row)
    PACKED: tl.constexpr = (OUTPUTS * (2 if GATED else 1) + 63) // 64 * 64
    n = (tl.program_id(0) * N + tl.arange(0, N)) % PACKED
    inputs, sums = at(x, source, part), tl.zeros([N, M], tl.float32)
    if CODES is not None:
        own, input_scales = at(weights, matrix, (n // 64).to(tl.int64)), at(x_scales, source, part)
        totals = input_scales if x_sums is None else at(x_sums, source, part)
        if INTEGER_SCALING:
            sums = integer_scaled(sums, own, n % 64, inputs, input_scales, totals, K, CODES)
        else:
            sums = float_scaled(sums, own, n % 64, inputs, input_scales, totals, K, CODES)
    elif GROUP is not None:
        own, own_scales = at(weights, matrix, n.to(tl.int64)), at(scales, matrix, n // 64) + n % 64
        input_scales = at(x_scales, source, part)
        sums = _int8(sums, own, own_scales, inputs, input_scales, K, GROUP, STEP, STAGES)
    else:
        sums = _floats(sums, at(weights, matrix, n.to(tl.int64)), inputs, K, STEP)
    if bias is not None:
        sums += tl.load(bias + matrix * PACKED + n)[:, None]
    if GATED:
        gate, up = tl.split(tl.reshape(tl.trans(sums), [M, N // 2, 2]))
        result = activate(gate, up, F)
    else:
        result = tl.trans(sums) * SCALE
    column = (tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    mask = live[:, None] & (column < OUTPUTS)
    if residual is not None:
        result += tl.load(at(residual, row, part)[:, None] + column, mask)
    tl.store(at(out, row, part)[:, None] + column, result, mask)
