"""Multiplies rows by a stack of matrices. `matmul` in csrc/matmul.cpp defines the result.

Tensor cores want many rows on the left but take few columns on the right. So the weights are the
left operand, and the sums are [rows of the matrix, products], unless many products make it FLIPPED.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.arithmetic import activate, chain
from baton.shared.ops.triton.kernels.codes import float_scaled, integer_scaled
from baton.shared.ops.triton.kernels.common import at, kernel
from baton.shared.ops.triton.kernels.overlap import await_inputs, prefetch


@triton.jit
def _operands(
    weights,
    x,
    first,
    done,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
    WHOLE: tl.constexpr,
    FLIPPED: tl.constexpr,
):
    """Loads STEP inputs of the run of SIZE that begins at `first`, of which some are `done`."""
    k = done + tl.arange(0, STEP)
    left = (x if FLIPPED else weights)[:, None] + first + k[None, :]
    right = (weights if FLIPPED else x)[None, :] + first + k[:, None]
    if WHOLE:
        a, b = tl.load(left), tl.load(right)
    else:
        a, b = tl.load(left, k[None, :] < SIZE, other=0), tl.load(right, k[:, None] < SIZE, other=0)
    return a, b


@triton.jit
def _floats(out, weights, x, K: tl.constexpr, STEP: tl.constexpr, FLIPPED: tl.constexpr):
    # The compiler would start a lone product from the bias or the residual, instead of adding that
    # afterwards. So there are always two steps, even if the second is empty.
    for done in range(0, max(K, 2 * STEP), STEP):
        a, b = _operands(weights, x, 0, done, K, STEP, K % STEP == 0 and K > STEP, FLIPPED)
        if weights.dtype.element_ty == tl.bfloat16:
            out = tl.dot(a, b, out)
        else:
            out = chain(a.to(tl.float32), b.to(tl.float32), out)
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
    TOGETHER: tl.constexpr,
    FLIPPED: tl.constexpr,
):
    for first in tl.range(0, K // GROUP, TOGETHER, num_stages=STAGES):
        for number in tl.static_range(TOGETHER):
            group, sums = first + number, tl.zeros(out.shape, tl.int32)
            for done in range(0, GROUP, STEP):
                a, b = _operands(
                    weights, x, group * GROUP, done, GROUP, STEP, GROUP % STEP == 0, FLIPPED
                )
                sums = tl.dot(a, b, sums, out_dtype=tl.int32)
            own, other = tl.load(scales + group * 64), tl.load(x_scales + group)
            if FLIPPED:
                out = tl.fma(sums.to(tl.float32) * own[None, :], other[:, None], out)
            else:
                out = tl.fma(sums.to(tl.float32) * own[:, None], other[None, :], out)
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
    TOGETHER: tl.constexpr,
    FLIPPED: tl.constexpr,
    AHEAD: tl.constexpr,
    values=None,
):
    """A program multiplies M products, each of which is one part of a row, by N rows of a matrix.

    `products` and `matrices` come from `sort_choices`. With `matrices` alone, each product has a
    program and a matrix of its own. With neither, a part is its matrix's number. AHEAD bytes of
    each of its rows are fetched while the kernel before still runs. `values` gets `out` in bf16.
    """
    PACKED: tl.constexpr = (OUTPUTS * (2 if GATED else 1) + 63) // 64 * 64
    tile, m = tl.program_id(1), tl.arange(0, M)
    n = (tl.program_id(0) * N + tl.arange(0, N)) % PACKED
    if AHEAD > 0:
        early = tl.program_id(2) if matrices is None else tl.maximum(tl.load(matrices + tile), 0)
        prefetch(at(weights, early, n.to(tl.int64)), AHEAD)
        if GROUP is not None and K // GROUP % 4 == 0:
            prefetch(at(scales, early, n // 64) + n % 64 * (K // GROUP), K // GROUP * 4)
    await_inputs()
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
    inputs = at(x, source, part)
    sums = tl.zeros([M, N] if FLIPPED else [N, M], tl.float32)
    if CODES is not None:
        own, input_scales = at(weights, matrix, (n // 64).to(tl.int64)), at(x_scales, source, part)
        totals = input_scales if x_sums is None else at(x_sums, source, part)
        if INTEGER_SCALING:
            sums = integer_scaled(
                sums, own, n % 64, inputs, input_scales, totals, K, CODES, TOGETHER
            )
        else:
            sums = float_scaled(sums, own, n % 64, inputs, input_scales, totals, K, CODES, TOGETHER)
    elif GROUP is not None:
        own, own_scales = at(weights, matrix, n.to(tl.int64)), at(scales, matrix, n // 64) + n % 64
        input_scales = at(x_scales, source, part)
        sums = _int8(
            sums, own, own_scales, inputs, input_scales, K, GROUP, STEP, STAGES, TOGETHER, FLIPPED
        )
    else:
        sums = _floats(sums, at(weights, matrix, n.to(tl.int64)), inputs, K, STEP, FLIPPED)
    if not FLIPPED:
        sums = tl.trans(sums)
    if bias is not None:
        sums += tl.load(bias + matrix * PACKED + n)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [M, N // 2, 2]))
        result = activate(gate, up, F)
    else:
        result = sums * SCALE
    column = (tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1]))[None, :]
    mask = live[:, None] & (column < OUTPUTS)
    if residual is not None:
        result += tl.load(at(residual, row, part)[:, None] + column, mask)
    tl.store(at(out, row, part)[:, None] + column, result, mask)
    if values is not None:
        starts = values + row.to(tl.int64) * out[1] + part * out[2]
        tl.store(starts[:, None] + column, result.to(tl.bfloat16), mask)
