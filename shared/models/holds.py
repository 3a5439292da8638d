"""Marks files and folders as in use, so that no other Baton process removes them.

A hold is a shared `flock`. The system releases it when the last descriptor or mapping that came
from the same `open` is gone, however its process ends.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def hold(descriptor: int) -> None:
    """Holds an open file or folder. A file system without locks needs no hold, because nothing can
    be claimed on it either."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[bool]:
    """Yields whether nothing holds `path`. If so, nothing can until the block ends."""
    # NFS grants an exclusive lock only to a descriptor that may write.
    writable = path.is_file() and os.access(path, os.W_OK)
    descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
    try:
        free = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            free = False
        yield free
    finally:
        os.close(descriptor)


def remove_unless_held(path: Path) -> bool:
    """Removes a file that nothing holds. Returns whether the file is gone."""
    with contextlib.suppress(FileNotFoundError), claimed(path) as free:
        if not free:
            return False
        path.unlink()
    return True
