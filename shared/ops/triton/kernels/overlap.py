"""Lets a kernel start while the one before it still runs, to hide the gaps in a decode step.

That is CUDA's programmatic dependent launch, which needs compute capability 9.0 or more.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from baton.shared.ops.triton.kernels.common import COMPILED


@triton.jit
def await_inputs():
    """Waits for the earlier kernels to end. Every program calls it before it touches memory or
    returns, because the next kernel waits only for this one."""
    if COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts, SIZE: tl.constexpr):
    """Asks for SIZE bytes from each start to be brought to the L2 cache. That is only a hint, so it
    may come before `await_inputs`. The starts and SIZE must be multiples of 16."""
    if COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
            "=r,l,r",
            [starts, tl.full(starts.shape, SIZE, tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
