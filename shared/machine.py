"""How many cores, sockets and bytes this process may use."""

import contextlib
import ctypes
import math
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


def allowed_cores() -> frozenset[int]:
    """Returns the cores that this process may be scheduled on."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Returns how many cores this process can keep busy, given its affinity and its cgroup's
    quota."""
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _cgroup_limits("cpu.max")]
    return min([len(allowed_cores()), *quotas])


def processor_model() -> str:
    """Returns what tells one model of processor from another. A virtual machine's name for it may
    not, so the numbers count too."""
    named = {line for line in _cpuinfo() if line.startswith(("cpu family", "model", "CPU part"))}
    return " ".join([platform.machine(), *sorted(named)])


def processor_name() -> str:
    """Returns a name for people to read. Linux has none for an Arm processor."""
    names = [line.partition(":")[2].strip() for line in _cpuinfo() if line.startswith("model name")]
    return f"{names[0]} ({platform.machine()})" if names else platform.machine()


def total_memory() -> int:
    """Returns the machine's memory in bytes, or the cgroup's limit if that is lower."""
    limits = [int(limit) for (limit,) in _cgroup_limits("memory.max")]
    with contextlib.suppress(OSError):  # A container's limit under version 1 of cgroups is here.
        limits.append(int((CGROUP_ROOT / "memory/memory.limit_in_bytes").read_text()))
    return min([psutil.virtual_memory().total, *limits])


def allow_many_sockets() -> None:
    """Raises the limit on open files. The usual 1,024 allows only a few hundred streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def return_free_memory() -> None:
    """Gives the system the freed pages that glibc's malloc would keep for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _cpuinfo() -> list[str]:
    return Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []


def _cgroup_limits(name: str) -> list[list[str]]:
    """Returns the fields of each limit that this process's cgroup (version 2) and its ancestors
    set."""
    try:
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        files = [CGROUP_ROOT / group / name for group in (own, *own.parents)]
        limits = [file.read_text().split() for file in files if file.exists()]
    except OSError:
        return []
    return [fields for fields in limits if fields[0] != "max"]
