"""What the system knows of a server's processes."""

import os
import re
import socket
from pathlib import Path

import psutil

from tests.support import forkserver


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def children_of(pid=None):
    """The oldest first, and without the tests' own fork server."""
    children = (each for each in psutil.Process(pid).children() if each.name() != forkserver.NAME)
    return sorted(children, key=lambda child: (child.create_time(), child.pid))


def ranks_of(worker):
    """In order, once the worker is ready."""
    assert worker.url
    return [psutil.Process(worker.process.pid), *children_of(worker.process.pid)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    """Returns a port for a server that starts later. A closed connection is left on it, so that for
    a minute the system gives it to nobody who asks for just any port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(address := listener.getsockname()):
            listener.accept()[0].close()  # The side that closes first lingers.
        return address[1]


def external_ranks(count, master="127.0.0.1"):
    """The environment that torchrun would give each rank."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": master, "MASTER_PORT": str(free_port())}
    return [os.environ | shared | {"RANK": str(rank)} for rank in range(count)]


def thread_ids():
    """This process's threads, native ones included."""
    return {thread.id for thread in psutil.Process().threads()}


def sockets_and_memory_files():
    """Those that this process has open."""
    targets = {os.path.realpath(file) for file in Path("/proc/self/fd").iterdir()}
    return {target for target in targets if "socket:" in target or "memfd:" in target}
