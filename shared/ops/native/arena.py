"""Buffers for the activations of a recorded forward pass."""

import math
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from baton.shared.ops.memory import lazy_memory

VECTOR = 16  # Kernels load and store whole vectors of up to this many values.


class Arena:
    """Allocates activations while a forward pass is recorded. A buffer is handed out again once no
    tensor refers to it, so the layers share a few buffers.

    A buffer keeps the length of its rows, because one row may pass through several kernels
    before the next row begins (csrc/row_work.h)."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._free: defaultdict[tuple[int, int], list[mmap.mmap]] = defaultdict(list)
        self._by_address: dict[int, mmap.mmap] = {}

    def new(self, *shape: int, dtype: torch.dtype = torch.float32, rows: int = 0) -> Tensor:
        """Returns a [rows, *shape] tensor. By default it has as many rows as the largest batch."""
        padded = (rows or self._rows, *shape[:-1], math.ceil(shape[-1] / VECTOR) * VECTOR)
        size = (math.prod(padded) + VECTOR) * dtype.itemsize  # A slice may start at any column.
        free = self._free[padded[0], size]
        memory = free.pop() if free else lazy_memory(size)
        loan = memoryview(memory)  # The tensor and all its views keep this alive.
        weakref.finalize(loan, free.append, memory)
        flat = torch.frombuffer(loan, dtype=dtype)
        self._by_address[flat.data_ptr()] = memory
        return flat[:-VECTOR].view(padded)[..., : shape[-1]]

    def unowned(self, tensor: Tensor) -> Tensor:
        """Returns the same view, but one that does not keep its buffer from being handed out
        again."""
        memory = self._by_address.get(tensor.untyped_storage().data_ptr())
        if memory is None:
            return tensor
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
