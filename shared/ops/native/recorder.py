"""Records a forward pass as native calls, so that a step costs one call from Python."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from baton.shared.ops.interface import Cache, CacheSpec, Matrices, Ops, Routing
from baton.shared.ops.memory import lazy_memory
from baton.shared.ops.native.cache import NativeCache
from baton.shared.ops.native.library import Calls

VECTOR = 16  # Kernels store whole vectors of up to this many values.


class Arena:
    """Buffers for activations. One is handed out again once no tensor of the trace refers to it."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        padded = (self._rows, *shape[:-1], math.ceil(shape[-1] / VECTOR) * VECTOR)
        size = math.prod(padded) * dtype.itemsize
        free = self._free[size]
        memory = free.pop() if free else lazy_memory(size)
        loan = memoryview(memory)  # The tensor and all its views keep this alive.
        weakref.finalize(loan, free.append, memory)
        return torch.frombuffer(loan, dtype=dtype).view(padded)[..., : shape[-1]]


class Recorder(Ops):
    def __init__(self, calls: Calls, arena: Arena, caches: Mapping[CacheSpec, Cache]) -> None:
        self._add = calls.add
        self._new = arena.new
        self._caches = caches

    def _storage(self, spec: CacheSpec) -> Tensor:
        cache = self._caches[spec]
        assert isinstance(cache, NativeCache)
        return cache.storage

    def embed(self, table: Tensor, scale: float) -> Tensor:
        out = self._new(table.shape[1])
        self._add("embed", table, scale, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = self._new(*x.shape[1:])
        self._add("rms_norm", x, weight, epsilon, out)
        return out

    def linear(
        self, x: Tensor, weight: Matrices, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        return self._matmul(x, weight, None, scale, residual, self._new(weight.format.outputs))

    def grouped_linear(self, x: Tensor, weights: Matrices, choices: Tensor) -> Tensor:
        out = self._new(choices.shape[1], weights.format.outputs)
        return self._matmul(x, weights, choices, 1.0, None, out)

    def _matmul(
        self,
        x: Tensor,
        weights: Matrices,
        choices: Tensor | None,
        scale: float,
        residual: Tensor | None,
        out: Tensor,
    ) -> Tensor:
        form = weights.format
        assert x.shape[-1] == form.inputs
        packed = weights.data, weights.scales
        self._add("matmul", x, *packed, choices, form.group, True, form.gated, scale, residual, out)
        return out

    def rotary_angles(self, frequencies: Tensor, scale: float) -> Tensor:
        out = self._new(2 * len(frequencies))
        self._add("rotary_angles", frequencies, scale, out)
        return out

    def rotate(self, x: Tensor, angles: Tensor) -> None:
        self._add("rotate", x, angles)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: CacheSpec, scale: float) -> Tensor:
        out = self._new(*q.shape[1:])
        self._add("kv_append", k, v, self._storage(cache))
        self._add("attention", q, self._storage(cache), scale, out)
        return out

    def route(self, logits: Tensor, chosen: int) -> Routing:
        routing = Routing(self._new(chosen, dtype=torch.int32), self._new(chosen))
        self._add("route", logits, *routing)
        return routing

    def combine(self, x: Tensor, weights: Tensor, scale: float, residual: Tensor) -> Tensor:
        out = self._new(x.shape[-1])
        self._add("combine", x, weights, scale, residual, out)
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        out = self._new(x.shape[1])
        self._add("keep_outputs", x, out)
        return out
