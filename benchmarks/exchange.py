"""Times one layer's token exchange, out and back, with uniform routing and no arithmetic."""

import argparse
import multiprocessing
import statistics
import time
from array import array
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from baton.shared.machine import usable_cores
from baton.shared.moe.exchange import EXCHANGES, choose_exchange
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Ops, Program
from baton.shared.ops.selection import select_backend
from baton.shared.parallel.communicators import StoreServer, Topology, connect, join_store
from baton.shared.parallel.hosts import RankHost
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from baton.shared.parallel.ring_buffers import MemoryFile

TOKENS = 1, 16, 128, 512, 2048  # of all ranks together
HIDDEN, EXPERTS, CHOSEN = 2048, 128, 8  # Qwen3-30B-A3B's


def exchange_program(
    rank_info: RankInfo, topology: Topology, store: tuple[str, int] | None
) -> Program:
    backend, rows = select_backend("cpu", "auto"), max(TOKENS) // rank_info.layout.ranks
    backend.set_threads(1)
    torch.set_num_threads(backend.torch_threads)
    communicators = connect(
        rank_info,
        topology,
        join_store(store) if store else None,
        backend.device,
        rank_info.layout.ranks <= usable_cores(),
    )
    torch.manual_seed(rank_info.rank)
    x, choices = torch.randn(rows, HIDDEN), torch.rand(rows, EXPERTS).topk(CHOSEN)[1].int()
    results = torch.randn(max(TOKENS) * CHOSEN, 1, HIDDEN)
    expert_map = ExpertMap(rank_info, EXPERTS, backend.device)

    def forward(ops: Ops) -> Tensor:
        return ops.comm.run_experts(x, choices, expert_map, lambda work: results)

    return backend.prepare(forward, {}, rows, communicators)


def measure(program: Program, rank_info: RankInfo, tokens: int, rounds: int) -> Iterator[float]:
    """Returns the median seconds of each kind of exchange. The kinds take turns."""
    rank_rows = array("i", map(len, rank_info.world.shards(tokens)))
    batch = Batch(1, tokens=array("i", [0] * rank_rows[rank_info.rank]), rank_rows=rank_rows)
    repeats, seconds = max(2, 20 // tokens), {name: list[float]() for name in EXCHANGES}
    for _ in range(rounds):
        for name, times in seconds.items():
            step, start = replace(batch, exchange=name), time.perf_counter()
            for _ in range(repeats):
                program(step)
            times.append((time.perf_counter() - start) / repeats)
    return map(statistics.median, seconds.values())


def run_rank(
    rank_info: RankInfo, topology: Topology, store: tuple[str, int] | None, rounds: int
) -> None:
    program, ranks = exchange_program(rank_info, topology, store), rank_info.layout.ranks
    for tokens in TOKENS:
        cells = " | ".join(
            f"{1000 * each:.3f}" for each in measure(program, rank_info, tokens, rounds)
        )
        # The last rank prints, because it has a row even when there is only one token.
        if rank_info.rank == ranks - 1:
            link, default = "gloo" if store else "memory", choose_exchange(ranks, tokens)
            print(f"| {link} | {ranks} | {tokens} | {cells} | {default} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(f"| Link | Ranks | Tokens | {', ms | '.join(EXCHANGES)}, ms | Default |", flush=True)
    print("| --- " * 7 + "|", flush=True)
    for shared_memory in (True, False):
        for ranks in arguments.ranks:
            memory = MemoryFile()
            hosts = [RankHost("here", frozenset(), memory.path)] * ranks
            topology, store = Topology(hosts, shared_memory, False, None), StoreServer("127.0.0.1")
            address = store.address if topology.needs_torch else None
            processes = [
                multiprocessing.get_context("spawn").Process(
                    target=run_rank,
                    args=(
                        RankInfo(ParallelLayout(dp=ranks), rank),
                        topology,
                        address,
                        arguments.rounds,
                    ),
                    daemon=True,
                )
                for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            memory.close()


if __name__ == "__main__":
    main()
