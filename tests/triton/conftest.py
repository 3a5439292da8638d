"""These tests run the Triton kernels on a GPU if there is one, and otherwise in the interpreter."""

import functools
import math
import operator

import pytest
import torch
from triton.runtime import interpreter

from baton.shared.ops.selection import select_backend
from baton.shared.ops.triton.launch import INTERPRETED, Launch, Launcher


@pytest.fixture(scope="session")
def on_triton():
    """The settings that choose the back end."""
    return {"device": "cuda" if torch.cuda.is_available() else "cpu", "kernels": "triton"}


@pytest.fixture
def triton(on_triton):
    torch.manual_seed(0)
    return select_backend(**on_triton)


@pytest.fixture(autouse=True)
def guarded_memory(monkeypatch):
    """The interpreter would let a stray access pass that stops a GPU, and new memory on a CPU is
    often zeros, and on a GPU an earlier result. So every access must lie in an operand, and new
    tensors hold nonsense. Captured steps are spared that, so that their kernels still overlap."""
    new = Launcher.new

    def poisoned(launcher, *shape, **options):
        tensor = new(launcher, *shape, **options)
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return tensor
        return tensor.fill_(math.nan if tensor.is_floating_point() else 111)

    monkeypatch.setattr(Launcher, "new", poisoned)
    if not INTERPRETED:
        return
    builder, run, operands = interpreter.interpreter_builder, Launch.run, []
    load, store = builder.create_masked_load, builder.create_masked_store

    def check(pointers, mask):
        used = pointers.data[mask.data.astype(bool, copy=False)]
        if not used.size:
            return
        low, high = int(used.min()), int(used.max())
        if not any(start <= low and high < end for start, end in operands):
            inside = ((start <= used) & (used < end) for start, end in operands)
            assert functools.reduce(operator.or_, inside).all(), "an access outside every operand"

    def noting(launch):
        operands[:] = _extents((*launch.arguments, *launch.added.values()))
        run(launch)

    monkeypatch.setattr(Launch, "run", noting)
    monkeypatch.setattr(builder, "create_masked_load", lambda *a: check(*a[:2]) or load(*a))
    monkeypatch.setattr(builder, "create_masked_store", lambda *a: check(a[0], a[2]) or store(*a))


def _extents(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _extents(each)
        elif torch.is_tensor(each) and each.numel():
            last = sum(
                (size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True)
            )
            yield each.data_ptr(), each.data_ptr() + (last + 1) * each.itemsize
