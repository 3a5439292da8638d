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
    """Waits for the kernel before this one to end. Every program calls it before it writes or
    returns, because the next kernel waits only for this one. Until then it may read only what that
    kernel does not write, such as weights and the step's numbers."""
    if COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts, size):
    """Asks for `size` bytes from each start to be brought to the L2 cache. That is only a hint.
    The starts and sizes must be multiples of 16."""
    if COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; "
            "mov.b32 $0, 0; }",
            "=r,l,r",
            [starts, tl.zeros(starts.shape, tl.int32) + size],
            tl.int32,
            is_pure=False,
            pack=1,
        )
