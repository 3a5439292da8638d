"""The memory that the ranks of one host share. csrc/mail.h describes its contents."""

import mmap
import os
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError

PIPE_BYTES = 256 << 10
HOST_BYTES = 64 << 20  # With many ranks, pipes shrink to keep within this.
SMALLEST_PIPE = 16 << 10


@dataclass(frozen=True)
class Pipes:
    """A team's view of them. Mirrors `Team` in csrc/mail.h."""

    memory: Tensor
    members: Tensor
    place: int
    may_spin: bool


def offer_memory() -> str | None:
    """A path under which this user's other processes open a file in memory. It has no name, so
    nothing is left behind, and a container's small /dev/shm does not limit it."""
    if not hasattr(os, "memfd_create"):
        return None
    return f"/proc/{os.getpid()}/fd/{os.memfd_create('baton-pipes')}"


def map_pipes(path: str, ranks: int) -> Tensor:
    """[ranks, ranks, bytes]"""
    size = max(SMALLEST_PIPE, min(PIPE_BYTES, HOST_BYTES // ranks**2 // 4096 * 4096))
    try:
        with open(path, "r+b") as file:
            file.truncate(ranks**2 * size)
            memory = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise SetupError(
            f"The ranks cannot share memory: {error.strerror}. Pass --disable-custom-all-reduce."
        ) from None
    return torch.frombuffer(memory, dtype=torch.uint8).view(ranks, ranks, size)
