"""Limits the threads that torch's CPU operations use, for the calling thread alone.

`torch.set_num_threads` also sets the default of every thread that starts later, which a library
must not do to its host program. OpenMP and MKL keep a count for each thread, so those are set here.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import torch


def limit_torch_threads(count: int) -> None:
    """Makes torch operations on this thread use `count` threads from now on."""
    _set_counts(count, count)


@contextlib.contextmanager
def limited_torch_threads(count: int) -> Iterator[None]:
    """Makes torch operations on this thread use `count` threads until the block ends."""
    previous = _set_counts(count, count)
    try:
        yield
    finally:
        _set_counts(*previous)


def _set_counts(openmp: int, mkl: int) -> tuple[int, int]:
    """Sets this thread's counts and returns the previous ones. A torch build may lack either."""
    # This also runs torch's lazy set-up of the thread, which would otherwise undo the change.
    previous_openmp, previous_mkl = torch.get_num_threads(), 0
    runtime = ctypes.CDLL(torch._C.__file__)  # Its symbols include those of the libraries it links.
    with contextlib.suppress(AttributeError):
        runtime.omp_set_num_threads(openmp)
    with contextlib.suppress(AttributeError):
        previous_mkl = runtime.MKL_Set_Num_Threads_Local(mkl)
    return previous_openmp, previous_mkl
