"""The shared memory through which the ranks of one host exchange activations.

It holds a ring buffer for each ordered pair of ranks. csrc/mailbox.h reads and writes them.
"""

import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.parallel.layout import RankGroup

BUFFER_BYTES = 256 << 10
HOST_BYTES = 64 << 20  # With many ranks, the buffers shrink to keep within this.
SMALLEST_BUFFER = 16 << 10


class RingBuffers(NamedTuple):
    """One group's view of its host's ring buffers. Mirrors `RankGroup` in csrc/mailbox.h."""

    buffers: Tensor  # [from, to, bytes], for all ranks of the host
    members: Tensor  # each member's index in `buffers`
    own_index: int  # this rank's, among the members
    may_spin: bool  # whether every rank has a core of its own to wait on

    @classmethod
    def of(
        cls, memory: mmap.mmap, host_ranks: Sequence[int], group: RankGroup, may_spin: bool
    ) -> "RingBuffers":
        count = len(host_ranks)
        buffers = torch.frombuffer(memory, dtype=torch.uint8).view(count, count, -1)
        members = torch.tensor([host_ranks.index(rank) for rank in group.ranks], dtype=torch.int32)
        return cls(buffers, members, group.index, may_spin)


class MemoryFile:
    """A file in memory that this user's other processes can open at `path`. It has no name, so
    nothing is left behind, and a container's small /dev/shm does not limit it."""

    def __init__(self) -> None:
        self._file = os.memfd_create("baton-ranks") if hasattr(os, "memfd_create") else None
        self.path = None if self._file is None else f"/proc/{os.getpid()}/fd/{self._file}"

    def close(self) -> None:
        """Closes the file. Mappings of it stay valid."""
        if self._file is not None:
            os.close(self._file)
            self._file = None


def map_ring_buffers(path: str, ranks: int) -> mmap.mmap:
    """Maps a `MemoryFile`, with room for a ring buffer for each ordered pair of `ranks`."""
    size = max(SMALLEST_BUFFER, min(BUFFER_BYTES, HOST_BYTES // ranks**2 // 4096 * 4096))
    try:
        with open(path, "r+b") as file:
            file.truncate(ranks**2 * size)
            return mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise SetupError(
            f"The ranks cannot share memory: {error.strerror}. Pass --disable-custom-all-reduce."
        ) from None
