"""Mapped memory: for buffers that cost nothing until touched, and for weights."""

import contextlib
import math
import mmap
import os
import sys

import torch
from torch import Tensor

# Linux's numbers for what Python has no name for.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_POPULATE_READ = 22 if sys.platform == "linux" else mmap.MADV_WILLNEED


def lazy_memory(size: int) -> mmap.mmap:
    """Zeroed, and in huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    _prefer_huge_pages(memory)
    return memory


def _prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def read_in(memory: mmap.mmap) -> None:
    """Maps a file's pages now, in order, so that the first request does not fault them in."""
    _prefer_huge_pages(memory)
    with contextlib.suppress(OSError):
        memory.madvise(_POPULATE_READ)


def forget_pages(file: int) -> None:
    """Writing leaves a file cached in small pages. Read afresh, it can get huge ones."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def lazy_zeros(*shape: int, dtype: torch.dtype) -> Tensor:
    memory = lazy_memory(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
