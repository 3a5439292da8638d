"""Places a host's ranks on its NUMA nodes. Loads no torch.

Linux gives a page to the node of the thread that first touches it. A rank has its own file of
weights and its own KV pool, so binding its threads places its memory too.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from baton.shared.errors import SetupError
from baton.shared.machine import allowed_cores

NODES_FOLDER = Path("/sys/devices/system/node")

Cores = frozenset[int]


def nodes_of(cores: Cores) -> dict[int, Cores]:
    """Divides `cores` by node. Nodes that have none of them are left out."""
    nodes = {
        int(folder.name[4:]): cores & {int(each.name[3:]) for each in folder.glob("cpu[0-9]*")}
        for folder in NODES_FOLDER.glob("node[0-9]*")
    }
    return {number: own for number, own in sorted(nodes.items()) if own}


def node_count() -> int:
    return len(nodes_of(allowed_cores())) or 1


def place(ranks: Sequence[Cores], chosen: Sequence[int] = ()) -> list[Cores]:
    """Returns the cores for each rank of this host, given those that it may run on, and perhaps
    the node `chosen` for it. Ranks stay as they are if something else has bound them, or if they
    cannot share the nodes evenly, since the slowest rank sets the pace."""
    nodes, count = nodes_of(frozenset().union(*ranks)), len(ranks)
    if chosen:
        if len(chosen) < count or not nodes.keys() >= set(chosen[:count]):
            raise SetupError(
                f"--numa-bind-nodes needs a node for each of this host's {count} ranks. "
                f"The nodes with usable cores are: {', '.join(map(str, nodes)) or 'none'}."
            )
        return [nodes[number] for number in chosen[:count]]
    sizes, groups = {len(each) for each in nodes.values()}, list(nodes.values())
    if len(set(ranks)) > 1 or len(sizes) != 1 or (count % len(groups) and len(groups) % count):
        return list(ranks)
    # Neighbouring ranks, which form a replica or an expert group, get neighbouring nodes.
    firsts = (rank * len(groups) // count for rank in range(count))
    return [frozenset().union(*groups[at : at + max(1, len(groups) // count)]) for at in firsts]


def bind(cores: Cores) -> None:
    """Binds the calling thread, and so those that it starts later."""
    if cores != allowed_cores():
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def unbinding() -> Iterator[None]:
    """At the end, gives the calling thread back the cores that it has now."""
    cores = allowed_cores()
    try:
        yield
    finally:
        bind(cores)
