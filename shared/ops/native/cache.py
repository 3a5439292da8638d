"""KV storage in the kernels' layout."""

import math

import torch
from torch import Tensor

from baton.shared.ops.interface import PAGE_SLOTS, Cache, CacheSpec
from baton.shared.ops.memory import lazy_zeros
from baton.shared.ops.native.library import Library


class NativeCache(Cache):
    """Keys and values in pages. csrc/kv_pages.h and int8_pages.h describe `storage`."""

    def __init__(self, library: Library, spec: CacheSpec, slots: int, dtype: torch.dtype) -> None:
        self._library = library
        pages = math.ceil(slots / PAGE_SLOTS)
        self.storage = lazy_zeros(
            pages, spec.heads, PAGE_SLOTS * spec.stored_width(dtype), dtype=dtype
        )

    def read(self, slots: Tensor, rows: Tensor) -> None:
        self._library.call("kv_copy", 0, self.storage, slots, rows, False)

    def write(self, slots: Tensor, rows: Tensor) -> None:
        self._library.call("kv_copy", 0, self.storage, slots, rows, True)
