"""These tests run the Triton kernels on a GPU if there is one, and otherwise in the interpreter."""

import functools
import math
import operator
from collections import deque

import pytest
import torch
from triton.runtime import interpreter

from baton.shared.ops.selection import select_backend
from baton.shared.ops.triton.kernels.overlap import await_inputs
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
    if INTERPRETED:
        _Guard().install(monkeypatch)


class _Guard:
    """It also stands in for the overlap of kernels: until a program has called `await_inputs`, it
    may write nothing, and read nothing that the launch before its own has written."""

    def __init__(self):
        self.launches = deque(maxlen=2)  # Holding them keeps their memory from being used again.
        self.operands, self.written, self.pending, self.is_early = [], set(), set(), False

    def install(self, monkeypatch):
        builder = interpreter.interpreter_builder

        def before(owner, name, check):
            usual = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a: check(*a) or usual(*a))

        before(Launch, "run", self.launch)
        before(builder, "set_grid_idx", lambda *_: setattr(self, "is_early", True))
        before(await_inputs, "rewrite", lambda: setattr(self, "is_early", False))
        before(builder, "create_masked_load", lambda pointers, mask, *_: self.load(pointers, mask))
        before(builder, "create_masked_store", lambda to, _, mask, *__: self.store(to, mask))

    def launch(self, launch):
        self.launches.append(launch)
        self.operands = list(_extents((*launch.arguments, *launch.added.values())))
        self.pending, self.written = self.written, set()

    def load(self, pointers, mask):
        touched = self.touched(pointers, mask)
        assert not (self.is_early and any(_overlap(touched, each) for each in self.pending)), (
            "a read that races with the kernel before"
        )

    def store(self, pointers, mask):
        assert not self.is_early, "a write before `await_inputs`"
        self.written.add(self.touched(pointers, mask))

    def touched(self, pointers, mask):
        used = pointers.data[mask.data.astype(bool, copy=False)]
        if not used.size:
            return 0, 0
        low, high = int(used.min()), int(used.max())
        if not any(start <= low and high < end for start, end in self.operands):
            inside = ((start <= used) & (used < end) for start, end in self.operands)
            assert functools.reduce(operator.or_, inside).all(), "an access outside every operand"
        return low, high + 1


def _overlap(first, second):
    return first[0] < second[1] and second[0] < first[1]


def _extents(arguments):
    for each in arguments:
        if isinstance(each, tuple):
            yield from _extents(each)
        elif torch.is_tensor(each) and each.numel():
            last = sum(
                (size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True)
            )
            yield each.data_ptr(), each.data_ptr() + (last + 1) * each.itemsize
