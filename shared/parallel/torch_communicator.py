"""Collectives on torch.distributed. They copy rows between ranks and never add them up.

Each communicator builds its process group directly. Nothing uses torch's default group, so several
engines, and the host program's own groups, can share a process.
"""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.shared.parallel.hosts import interface_of

# A step may be slow for good reasons. It is the heartbeat that notices a rank that has gone.
TIMEOUT = timedelta(days=1)
_ABORT_POLL = timedelta(seconds=0.2)


class TorchCommunicator:
    """One group of ranks, on gloo for tensors on the CPU and on NCCL for those on a GPU."""

    def __init__(
        self, store: dist.Store, index: int, size: int, address: str, device: torch.device
    ) -> None:
        """All `size` members call this together. `address` is where this one listens."""
        self._on_gpu = device.type == "cuda"
        self._group = (_nccl_group if self._on_gpu else _gloo_group)(store, index, size, address)
        self._aborted = False
        self._abandoned: list[dist.Work] = []

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Returns each member's rows. The collective needs equal sizes, so they travel padded."""
        padded = x.new_empty(max(counts), *x.shape[1:])
        padded[: len(x)] = x
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel():
            self._wait(self._group.allgather([parts], [padded]))
        return [part[:count] for part, count in zip(parts, counts, strict=True)]

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends member i the next `sent[i]` rows of x. The result has `received[i]` from each."""
        out = x.new_empty(sum(received), *x.shape[1:])
        splits = list(received), list(sent)
        self._wait(self._group.alltoall_base(out, x.contiguous(), *splits, dist.AllToAllOptions()))
        return out

    def abort(self) -> None:
        """Makes a collective that waits for another rank raise. Any thread may call it."""
        if self._on_gpu and not self._aborted:
            self._group.abort()
        self._aborted = True

    def close(self) -> None:
        """Frees the group's threads and sockets. No collective may be running."""
        self.abort()
        group, abandoned = self._group, self._abandoned
        self._group, self._abandoned = None, []
        if not all(work.is_completed() for work in abandoned):
            threading.Thread(target=_hold, args=(group, abandoned), daemon=True).start()

    def _wait(self, work: dist.Work) -> None:
        """gloo cannot cancel a collective, so the wait wakes now and then to look for an abort."""
        try:
            while not self._on_gpu and not work.is_completed():
                if self._aborted:
                    self._abandoned.append(work)
                    raise ConnectionAbortedError("the wait for another rank was aborted")
                with contextlib.suppress(RuntimeError):  # A real error is raised again below.
                    work.wait(_ABORT_POLL)
            work.wait()
        finally:
            del work  # In a traceback it would keep the group's thread and sockets alive.


def _hold(group: object, abandoned: Sequence[dist.Work]) -> None:
    """Keeps a gloo group alive until its collectives end, because freeing it waits for them. That
    takes long only if a peer is frozen or cut off, and so has not closed its sockets."""
    while not all(work.is_completed() for work in abandoned):
        time.sleep(_ABORT_POLL.total_seconds())


def _gloo_group(store: dist.Store, index: int, size: int, address: str) -> Any:
    """Left to itself, gloo takes the address of the machine's name, which may be the wrong one."""
    gloo: Any = dist.ProcessGroupGloo
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        devices = [gloo.create_device(interface=name) for name in interfaces.split(",")]
    elif interface_of(address):
        devices = [gloo.create_device(hostname=address)]
    else:  # The address belongs to something that forwards to this machine.
        devices = [gloo.create_default_device()]
    options = gloo._Options()
    options._devices, options._threads, options._timeout = devices, 2 * len(devices), TIMEOUT
    return gloo(store, index, size, options)


def _nccl_group(store: dist.Store, index: int, size: int, address: str) -> Any:
    if interface := interface_of(address):  # NCCL can be told only through the environment.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = TIMEOUT
    return nccl(store, index, size, options)
