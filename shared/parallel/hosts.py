"""Identifies the hosts that ranks run on, and their addresses. Loads no torch."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton.shared.errors import SetupError

HOST_IP_VARIABLE = "VLLM_HOST_IP"


@dataclass(frozen=True)
class RankHost:
    """What a rank tells the leader about the host that it runs on."""

    identity: str  # equal for ranks that can share memory
    cores: frozenset[int]  # those that the rank may run on
    memory_path: str | None  # of the rank's `MemoryFile`


def host_identity() -> str:
    """Returns a string that is equal for processes on one host. Containers and network namespaces
    count as hosts of their own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return " ".join([boot, *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))])
    except OSError:
        return socket.gethostname()


def address_towards(host: str) -> str:
    """Returns this machine's address on the route to `host`. Nothing is sent."""
    if given := os.environ.get(HOST_IP_VARIABLE):
        return given
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SetupError(
            f"There is no IPv4 route to {host}: {error.strerror}. Set {HOST_IP_VARIABLE}."
        ) from None


def interface_of(address: str) -> str | None:
    """Returns the name of the network interface that has `address`, if this machine has it."""
    owners = psutil.net_if_addrs().items()
    return next((name for name, own in owners if address in (a.address for a in own)), None)
