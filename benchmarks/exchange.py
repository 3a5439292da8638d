"""One layer's token exchange, there and back, with uniform routing and no arithmetic."""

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
from baton.shared.moe.directory import Directory
from baton.shared.moe.exchange import EXCHANGES, choose_exchange
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Ops, Program
from baton.shared.ops.selection import select_backend
from baton.shared.parallel.hosts import Site
from baton.shared.parallel.layout import Layout, RankInfo
from baton.shared.parallel.network import Wiring, connect, open_store
from baton.shared.parallel.pipes import offer_memory

TOKENS = 1, 16, 128, 512, 2048  # of all ranks together
HIDDEN, EXPERTS, CHOSEN = 2048, 128, 8  # Qwen3-30B-A3B's


def exchange_program(rank_info: RankInfo, wiring: Wiring, store: tuple[str, int] | None) -> Program:
    backend, rows = select_backend("cpu", "auto"), max(TOKENS) // rank_info.layout.ranks
    backend.set_threads(1)
    network = connect(
        rank_info, wiring, store, backend.device, rank_info.layout.ranks <= usable_cores()
    )
    torch.manual_seed(rank_info.rank)
    x, choices = torch.randn(rows, HIDDEN), torch.rand(rows, EXPERTS).topk(CHOSEN)[1].int()
    results = torch.randn(max(TOKENS) * CHOSEN, 1, HIDDEN)
    directory = Directory(rank_info, EXPERTS, backend.device)

    def forward(ops: Ops) -> Tensor:
        return ops.move.round_trip(x, choices, directory, lambda work: results)

    return backend.prepare(forward, {}, rows, network)


def measure(program: Program, rank_info: RankInfo, tokens: int, rounds: int) -> Iterator[float]:
    """The median seconds of each exchange. They take turns."""
    shares = array("i", map(len, rank_info.everyone.shares(tokens)))
    batch = Batch(1, tokens=array("i", [0] * shares[rank_info.rank]), shares=shares)
    repeats, seconds = max(2, 20 // tokens), {name: list[float]() for name in EXCHANGES}
    for _ in range(rounds):
        for name, times in seconds.items():
            step, start = replace(batch, exchange=name), time.perf_counter()
            for _ in range(repeats):
                program(step)
            times.append((time.perf_counter() - start) / repeats)
    return map(statistics.median, seconds.values())


def run_rank(
    rank_info: RankInfo, wiring: Wiring, store: tuple[str, int] | None, rounds: int
) -> None:
    program, ranks = exchange_program(rank_info, wiring, store), rank_info.layout.ranks
    for tokens in TOKENS:
        cells = " | ".join(
            f"{1000 * each:.3f}" for each in measure(program, rank_info, tokens, rounds)
        )
        if rank_info.rank == ranks - 1:  # It has a row even when there is only one.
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
            sites = [Site("here", frozenset(), offer_memory())] * ranks
            wiring, store = Wiring(sites, shared_memory, False, None), open_store("127.0.0.1")
            address = (store.host, store.port) if wiring.needs_torch else None
            processes = [
                multiprocessing.get_context("spawn").Process(
                    target=run_rank,
                    args=(RankInfo(Layout(dp=ranks), rank), wiring, address, arguments.rounds),
                    daemon=True,
                )
                for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()


if __name__ == "__main__":
    main()
