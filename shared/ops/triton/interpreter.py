"""Makes Triton's interpreter compute what a GPU does, so that the same kernels can run on a CPU.

As it comes, the interpreter gives floats' products to BLAS, multiplies bf16's bits as integers,
and truncates where a GPU rounds. It also spends most of its time on patching itself again.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from baton.shared.errors import SetupError

RELEASE = "3.9"  # whose internals this file knows


def _floats(handle: Any) -> Any:
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _dot(a: Any, b: Any, sums: Any, *_: object) -> Any:
    left, right, total = _floats(a), _floats(b), sums.data
    if sums.dtype.scalar == tl.int32:
        total = total + (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int32)
    else:  # That is exact for fp32. For bf16 it stands in for the order that tensor cores have.
        columns, rows = map(
            np.ascontiguousarray, np.broadcast_arrays(left.T[..., None], right[:, None])
        )
        for column, row in zip(columns, rows, strict=True):
            total = interpreter._interpreter.fma_fp32(column, row, total)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _cast(usual: Callable[[Any, Any], Any], source: Any, target: Any) -> Any:
    kinds = source.dtype.scalar, target.scalar
    if kinds == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle(_floats(source), tl.float32)
    if kinds == (tl.float32, tl.bfloat16):
        bits = source.data.view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)
    return usual(source, target)


def _splat(usual: Callable[[Any, Any], Any], target: Any, scalar: Any) -> Any:
    """The interpreter leaves a comparison with its operands' type, and would spread it as that."""
    is_bool = scalar.data.dtype == np.bool_
    return usual(target, interpreter.TensorHandle(scalar.data, tl.int1) if is_bool else scalar)


@functools.cache
def adapt_interpreter() -> None:
    """Changes the interpreter for the whole process."""
    if not triton.__version__.startswith(f"{RELEASE}."):
        raise SetupError(f"TRITON_INTERPRET=1 needs Triton {RELEASE}, not {triton.__version__}.")
    warnings.filterwarnings("ignore", "All-NaN", module="triton")  # in rows of padding
    builder = interpreter.interpreter_builder
    builder.create_dot = _dot
    builder.cast_impl = functools.partial(_cast, builder.cast_impl)
    builder.create_splat = functools.partial(_splat, builder.create_splat)
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    for function in (_dot, tl.standard.sum.fn):  # Their modules see `tl` and `tl.core`.
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # It would copy every operand to the CPU and back, although other threads may be writing to it.
    interpreter.GridExecutor._init_args_hst = lambda _, *arguments: arguments
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
