"""How a rank reaches its groups: by shared memory within a host, or else by torch.distributed."""

import mmap
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from baton.shared.parallel.hosts import RankHost, address_towards
from baton.shared.parallel.layout import RankGroup, RankInfo
from baton.shared.parallel.ring_buffers import RingBuffers, map_ring_buffers
from baton.shared.parallel.torch_communicator import TIMEOUT, TorchCommunicator


@dataclass(frozen=True)
class Communicators:
    """One rank's links to the groups that it belongs to."""

    links: dict[RankGroup, TorchCommunicator | RingBuffers] = field(default_factory=dict)
    background: TorchCommunicator | None = None  # of all ranks, on the CPU, for moving experts
    exchange: str | None = None  # the kind of token exchange, if a flag has fixed it
    memory: mmap.mmap | None = None  # holds the ring buffers

    def abort_torch(self) -> None:
        """Aborts the torch communicators. `Backend.abort_collectives` also covers ring buffers."""
        for communicator in self._torch_communicators():
            communicator.abort()

    def close(self) -> None:
        """Frees the links. Recorded programs point into `memory`, so none may run afterwards."""
        for communicator in self._torch_communicators():
            communicator.close()
        if self.memory is not None:
            self.memory.close()

    def _torch_communicators(self) -> list[TorchCommunicator]:
        links = *self.links.values(), self.background
        return [link for link in links if isinstance(link, TorchCommunicator)]


SINGLE_RANK = Communicators()


@dataclass(frozen=True)
class Topology:
    """What all ranks must agree on to build their communicators. `hosts` is indexed by rank."""

    hosts: Sequence[RankHost]
    shared_memory: bool  # whether ranks on one host may use it
    background: bool  # whether experts move, which needs a communicator of its own
    exchange: str | None  # the kind of token exchange, if a flag has fixed it

    def neighbours(self, rank: int) -> list[int]:
        """Returns the ranks on `rank`'s host, itself included."""
        return [
            i for i, each in enumerate(self.hosts) if each.identity == self.hosts[rank].identity
        ]

    def uses_shared_memory(self, ranks: range) -> bool:
        """Whether a group of these ranks communicates through shared memory."""
        first = self.hosts[ranks[0]]
        together = all(self.hosts[rank].identity == first.identity for rank in ranks)
        return self.shared_memory and together and first.memory_path is not None

    @property
    def needs_torch(self) -> bool:
        """Whether any group needs torch.distributed."""
        return self.background or not self.uses_shared_memory(range(len(self.hosts)))


class StoreServer:
    """The store at which torch.distributed's ranks meet. It runs on the leader."""

    def __init__(self, host: str) -> None:
        # Left to open its own socket, the store would listen on every interface.
        listener = socket.create_server((host, 0), backlog=1024)
        self.address: tuple[str, int] = host, listener.getsockname()[1]
        self._store: dist.TCPStore | None = dist.TCPStore(
            *self.address,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        # The leader's own connection. One made after `close` would retry until its timeout.
        self.client: dist.TCPStore | None = join_store(self.address)

    def close(self) -> None:
        """Stops the server, which fails any rank that still waits at it."""
        self._store = self.client = None


def join_store(address: tuple[str, int]) -> dist.TCPStore:
    """Connects to a `StoreServer`."""
    store = dist.TCPStore(*address, wait_for_workers=False)
    store.set_timeout(TIMEOUT)
    return store


def connect(
    rank_info: RankInfo,
    topology: Topology,
    store: dist.TCPStore | None,
    device: torch.device,
    may_spin: bool,
) -> Communicators:
    """Builds one rank's communicators. All ranks call this together.

    `store` is a connection to a `StoreServer`, if the topology needs one.
    """
    neighbours = topology.neighbours(rank_info.rank)
    path = topology.hosts[neighbours[0]].memory_path
    memory = map_ring_buffers(path, len(neighbours)) if topology.shared_memory and path else None
    links: dict[RankGroup, TorchCommunicator | RingBuffers] = {}
    # Making a torch group waits for its members, so all ranks go through the kinds in one order.
    for group in (rank_info.world, rank_info.tp_group, rank_info.dp_group, rank_info.etp_group):
        if group.size == 1 or group in links:
            continue
        if topology.uses_shared_memory(group.ranks):
            assert memory is not None
            links[group] = RingBuffers.of(memory, neighbours, group, may_spin)
        else:
            links[group] = _on_torch(store, str(group.ranks), group, device)
    background = None
    if topology.background:
        background = _on_torch(store, "background", rank_info.world, torch.device("cpu"))
    return Communicators(links, background, topology.exchange, memory)


def _on_torch(
    store: dist.TCPStore | None, name: str, group: RankGroup, device: torch.device
) -> TorchCommunicator:
    assert store is not None
    keys, address = dist.PrefixStore(name, store), address_towards(store.host)
    return TorchCommunicator(keys, group.index, group.size, address, device)
