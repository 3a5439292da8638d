"""One rank's KV storage for every layer, and its contents as bytes."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace

import numpy as np
import torch
from torch import Tensor

from baton.shared.kv.wire import CHUNK_BYTES, chunk_tokens
from baton.shared.ops.interface import PAGE_SLOTS, Backend, Cache, CacheSpec
from baton.shared.ops.memory import lazy_memory

_libc = ctypes.CDLL(None)
_spare: deque[mmap.mmap] = deque(maxlen=8)


def token_bytes(specs: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    """Returns the bytes of KV cache that one token takes in all these layers."""
    return sum(spec.heads * spec.stored_width(dtype) for spec in specs) * dtype.itemsize


def by_shape(specs: Sequence[CacheSpec]) -> list[list[CacheSpec]]:
    """Groups the caches that have the same shape, in order of first appearance."""
    groups: dict[tuple[object, ...], list[CacheSpec]] = {}
    for spec in specs:
        groups.setdefault(astuple(replace(spec, window=0)), []).append(spec)
    return list(groups.values())


def cache_format(specs: Sequence[CacheSpec], dtype: torch.dtype) -> str:
    """Describes the caches' shapes and type, for the fingerprint that two workers compare."""
    counts = (f"{len(each)} of {each[0].heads}x{each[0].width}" for each in by_shape(specs))
    return f"{', '.join(counts)} in {str(dtype).removeprefix('torch.')}"


class KVStore:
    """One rank's caches for all layers.

    `read` and `write` exchange tokens as bytes: [layers, tokens, heads, width] for each shape of
    cache in turn. That form does not depend on blocks or on a back end's layout. The layers of one
    shape lie end to end in one cache, so that one call copies them all.
    """

    def __init__(
        self, backend: Backend, specs: Sequence[CacheSpec], slots: int, dtype: torch.dtype
    ) -> None:
        self.token_bytes = token_bytes(specs, dtype)
        self.dtype = dtype
        self.caches: dict[CacheSpec, Cache] = {}
        self._joined: list[tuple[CacheSpec, Cache, Tensor]] = []  # with each layer's first slot
        self._slots = slots = slots + -slots % PAGE_SLOTS
        for group in by_shape(specs):
            cache = backend.new_cache(group[0], len(group) * slots, dtype)
            self.caches.update(zip(group, cache.split(len(group)), strict=True))
            firsts = torch.arange(0, len(group) * slots, slots, dtype=torch.int32)
            self._joined.append((group[0], cache, firsts[:, None]))

    def read(self, slots: Sequence[int]) -> memoryview:
        data = empty_buffer(len(slots) * self.token_bytes)
        for cache, indices, rows in self._pieces(slots, data):
            cache.read(indices, rows)
        return data

    def write(self, slots: Sequence[int], data: memoryview) -> None:
        for cache, indices, rows in self._pieces(slots, data):
            cache.write(indices, rows)

    def copy(self, source: int, target: int, count: int) -> None:
        """Copies `count` consecutive slots."""
        if not self.caches:
            return
        for first in range(0, count, most := chunk_tokens(self.token_bytes)):
            last = min(first + most, count)
            data = self.read(range(source + first, source + last))
            self.write(range(target + first, target + last), data)

    def empty(self, start: int, end: int) -> None:
        """Gives the memory of the slots from `start` up to `end` back to the system, as far as it
        lies in whole pages. They take memory again when they are next written."""
        for spec, cache in self.caches.items():
            if (storage := cache.storage).is_cpu:
                first, last = _whole(start, end, 1 if spec.shared_by_heads else PAGE_SLOTS)
                address, slot_bytes = storage.data_ptr(), storage.nbytes // self._slots
                _give_back(address + first * slot_bytes, address + last * slot_bytes)

    def _pieces(
        self, slots: Sequence[int], data: memoryview
    ) -> Iterator[tuple[Cache, Tensor, Tensor]]:
        own, rest = torch.tensor(slots, dtype=torch.int32), torch.frombuffer(data, dtype=self.dtype)
        for spec, cache, firsts in self._joined:
            indices = (firsts + own).flatten()
            shape = len(indices), spec.heads, spec.stored_width(self.dtype)
            piece, rest = rest.tensor_split([math.prod(shape)])
            yield cache, indices, piece.view(shape)


def _whole(start: int, end: int, unit: int) -> tuple[int, int]:
    """Narrows a range to whole units. If it holds none, its end may come before its start."""
    return start + -start % unit, end - end % unit


def _give_back(start: int, end: int) -> None:
    """Frees the pages between two addresses. Unlike `mmap.madvise`, ctypes releases the GIL."""
    start, end = _whole(start, end, mmap.PAGESIZE)
    if start < end:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def empty_buffer(size: int) -> memoryview:
    """Returns uninitialised bytes, whose memory is reused once nothing refers to them. Faulting in
    new pages would cost more than filling them."""
    try:
        memory = _spare.pop()
    except IndexError:  # Checking for a spare one first would race with other threads.
        memory = None
    if memory is None or len(memory) < size:
        memory = lazy_memory(max(size, CHUNK_BYTES))
    loan = np.frombuffer(memory, np.uint8, size)
    weakref.finalize(loan, _spare.append, memory)
    return loan.data
