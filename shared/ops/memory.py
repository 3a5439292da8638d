"""Memory that costs nothing until it is touched."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13.


def lazy_memory(size: int) -> mmap.mmap:
    """Zeroed, and in huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def lazy_zeros(*shape: int, dtype: torch.dtype) -> Tensor:
    memory = lazy_memory(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
