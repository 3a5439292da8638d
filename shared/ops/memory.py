"""Memory mappings: for buffers that cost nothing until they are touched, and for weights."""

import contextlib
import math
import mmap
import os
import sys

import torch
from torch import Tensor

# MAP_NORESERVE, which Python's mmap module lacks.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def lazy_memory(size: int) -> mmap.mmap:
    """Maps zeroed memory that is allocated when touched, in huge pages where the system has
    them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    prefer_huge_pages(memory)
    return memory


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Asks for huge pages for the parts of a mapping that have not been touched yet. Where the file
    system can cache a file that way, weights read about 5% faster."""
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # This call holds the GIL, so it must not wait for I/O.


def forget_pages(file: int) -> None:
    """Drops a file from the page cache. Writing leaves it cached in small pages, whereas a fresh
    read can get huge ones."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def lazy_zeros(*shape: int, dtype: torch.dtype) -> Tensor:
    """Returns a tensor of zeros on `lazy_memory`."""
    memory = lazy_memory(math.prod(shape) * dtype.itemsize)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
