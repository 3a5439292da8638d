"""Finds the keys that a token sees. PLAN is the `Plan` of an attention.

- In grouped attention, keys are numbered by position, and all are in the `far` cache.
- In latent attention, the window's keys come first, from the `near` cache. Those of the `far` cache
  follow unless the rate is 0, and only those of `selection` if there are picks.

A cache is its keys, its scales' words (caches.py), and a row's block table.
"""

import triton
import triton.language as tl

from baton.shared.ops.triton.kernels.common import at, slot_of


@triton.jit
def reach(position, PLAN: tl.constexpr):
    """Returns the number of the first key that a token sees, and that past its last."""
    end = position + 1
    first = end * 0
    if PLAN.latent:
        limit = tl.minimum(end, PLAN.window)
        if PLAN.rate > 0:
            limit += (
                tl.minimum(end // PLAN.rate, PLAN.picks) if PLAN.picks > 0 else end // PLAN.rate
            )
    else:
        limit = end
        if PLAN.window > 0:
            first = tl.maximum(end - PLAN.window, 0)
    return first, limit


@triton.jit
def _look_up(cache, head, position, live, RATE: tl.constexpr, BLOCK: tl.constexpr):
    index = slot_of(cache[2], position, live, BLOCK) // RATE
    return at(cache[0], index, head), at(cache[1], index, head)


@triton.jit
def find(source, number, PLAN: tl.constexpr):
    """Returns where some keys and their scales are, and which of them exist."""
    near, far, selection, row, head, position, first, limit = source
    live = (number >= first) & (number < limit)
    if PLAN.latent and PLAN.window > 0:
        number -= tl.minimum(position + 1, PLAN.window)
        is_near = number < 0
        keys, words = _look_up(near, 0, position + 1 + number, live & is_near, 1, PLAN.block)
    else:
        is_near = number < 0
    if PLAN.rate > 0:
        if PLAN.picks > 0:
            number = tl.load(at(selection, row, 0) + number, live & ~is_near, other=-1)
            live &= is_near | (number >= 0)
        far_keys, far_words = _look_up(
            far, head, number * PLAN.rate, live & ~is_near, PLAN.rate, PLAN.block
        )
        if PLAN.latent and PLAN.window > 0:
            keys, words = tl.where(is_near, keys, far_keys), tl.where(is_near, words, far_words)
        else:
            keys, words = far_keys, far_words
    return keys, words, live


@triton.jit
def columns(starts, live, WIDTH: tl.constexpr, C: tl.constexpr):
    column = tl.arange(0, C)[None, :]
    return tl.load(starts[:, None] + column, live[:, None] & (column < WIDTH), other=0)
