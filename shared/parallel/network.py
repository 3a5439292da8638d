"""How a rank reaches its teams: by shared memory within a host, or else by torch.distributed."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from baton.shared.parallel.group import Group
from baton.shared.parallel.hosts import Site, address_towards, interface_of
from baton.shared.parallel.layout import RankInfo, Team
from baton.shared.parallel.pipes import Pipes, map_pipes

# A step may be slow for good reasons. It is the lifeline that notices a rank that has gone.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Network:
    links: dict[Team, Group | Pipes] = field(default_factory=dict)
    background: Group | None = None  # of all ranks, on the CPU, for use beside the steps
    exchange: str | None = None  # of tokens, if a flag has fixed it


ALONE = Network()


@dataclass(frozen=True)
class Wiring:
    """What all ranks must agree on to build their networks."""

    sites: Sequence[Site]
    shared_memory: bool
    background: bool
    exchange: str | None

    def neighbours(self, rank: int) -> list[int]:
        """The ranks on its host, itself included."""
        return [i for i, site in enumerate(self.sites) if site.host == self.sites[rank].host]

    def is_piped(self, ranks: range) -> bool:
        first = self.sites[ranks[0]]
        together = all(self.sites[rank].host == first.host for rank in ranks)
        return self.shared_memory and together and first.memory_path is not None

    @property
    def needs_torch(self) -> bool:
        return self.background or not self.is_piped(range(len(self.sites)))


def open_store(host: str) -> dist.TCPStore:
    """Where torch.distributed's ranks meet. Left to itself it would listen on every interface."""
    listener = socket.create_server((host, 0), backlog=1024)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def connect(
    rank_info: RankInfo,
    wiring: Wiring,
    store: tuple[str, int] | None,
    device: torch.device,
    may_spin: bool,
) -> Network:
    """All ranks call this together."""
    if store:
        _join_torch(rank_info, store, device)
    neighbours = wiring.neighbours(rank_info.rank)
    path = wiring.sites[neighbours[0]].memory_path
    memory = map_pipes(path, len(neighbours)) if wiring.shared_memory and path else None
    links: dict[Team, Group | Pipes] = {}
    for ranks in _all_teams(rank_info):  # Every rank must see every group made, and in one order.
        handle = None if wiring.is_piped(ranks) else dist.new_group(list(ranks), _PATIENCE)
        if rank_info.rank not in ranks:
            continue
        team = Team(ranks, ranks.index(rank_info.rank))
        if handle:
            links[team] = Group(handle)
        elif memory is not None:
            members = torch.tensor([neighbours.index(rank) for rank in ranks], dtype=torch.int32)
            links[team] = Pipes(memory, members, team.place, may_spin)
    background = None
    if wiring.background:
        background = Group(dist.new_group(timeout=_PATIENCE, backend="gloo"))
    return Network(links, background, wiring.exchange)


def _all_teams(rank_info: RankInfo) -> list[range]:
    seats = [RankInfo(rank_info.layout, rank) for rank in rank_info.everyone.ranks]
    teams = (t for s in seats for t in (s.everyone, s.replica, s.counterparts, s.expert_group))
    return list(dict.fromkeys(team.ranks for team in teams if team.size > 1))


def _join_torch(rank_info: RankInfo, store: tuple[str, int], device: torch.device) -> None:
    # Both libraries would take the address of the machine's name, which may be the wrong network.
    if interface := interface_of(address_towards(store[0])):
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.TCPStore(*store, wait_for_workers=False),
        rank=rank_info.rank,
        world_size=rank_info.layout.ranks,
        timeout=_PATIENCE,
    )
