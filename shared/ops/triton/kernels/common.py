"""How kernels are declared, and how they find their data."""

import inspect

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # The interpreter runs no assembly.
# These vary from step to step, and must not make Triton compile a kernel again.
_COUNTS = {"rows", "items", "places", "tiles", "first_row", "token", "top"}


def kernel(function):
    counts = sorted(_COUNTS.intersection(inspect.signature(function).parameters))
    return triton.jit(function, do_not_specialize=counts)


@triton.jit
def at(view, row, part):
    return view[0] + tl.cast(row, tl.int64) * view[1] + part * view[2]


@triton.jit
def cells(items, PARTS: tl.constexpr, WIDTH: tl.constexpr, R: tl.constexpr, C: tl.constexpr):
    """A program's tile of R items by C columns, where an item is one part of one row. Returns the
    rows, the parts, the columns, and which cells exist."""
    item = (tl.program_id(0) * R + tl.arange(0, R))[:, None]
    column = (tl.program_id(1) * C + tl.arange(0, C))[None, :]
    return item // PARTS, item % PARTS, column, (item < items) & (column < WIDTH)


@triton.jit
def slot_of(table, position, mask, BLOCK: tl.constexpr):
    """Looks positions up in a block table."""
    own = tl.cast(position, tl.uint32)  # Signed division takes more instructions.
    return tl.load(table + own // BLOCK, mask, other=0) * BLOCK + (own % BLOCK).to(tl.int32)
