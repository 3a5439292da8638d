"""Compares `baton up` with a colocated Baton and with the peers' servers. All run in int8, and
take the same load in alternating rounds."""

import argparse
import asyncio
import contextlib
import random
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

import aiohttp

from baton import client
from baton.bench import report
from baton.bench.client import Endpoint
from baton.bench.dataset import RandomDataset
from baton.bench.load import Load
from baton.cli.up import DEFAULT_MODEL
from baton.shared.http.server import listen
from baton.shared.models.hub import locate
from baton.shared.text.tokenizer import Tokenizer
from baton.supervisor import temporary
from benchmarks import peer
from benchmarks.figures import ratios, spread


@dataclass(frozen=True)
class Work:
    prompt: int
    generated: int
    concurrency: int
    requests: int


WORKS = {
    "short": Work(512, 128, 16, 16),
    "long": Work(4096, 200, 8, 8),
    "lone": Work(512, 128, 1, 1),
}
MODEL = DEFAULT_MODEL, "-q=w8a8", "--kv-cache-dtype=int8", "--speculative-config.method=none"
PEER_FLAGS = {
    peer.LLAMA: "--cache-ram 0 -b 512 -fa off",
    peer.IK: "--cache-ram 0 -b 512 -fa on -ctk q8_0 -ctv q8_0 -rtr",
}
COLUMNS = {
    "output_throughput": "Output tokens a second",
    "p99_itl_ms": "p99 gap, ms",
    "median_ttft_ms": "First token, ms",
    "median_tpot_ms": "Each later token, ms",
}
Figures = dict[str, dict[str, list[float]]]  # by server and column, one for each round


@contextlib.asynccontextmanager
async def peer_server(
    session: aiohttp.ClientSession, other: peer.Peer, work: Work, flags: str
) -> AsyncIterator[str]:
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    context = work.concurrency * -(-(work.prompt + work.generated + 64) // 256) * 256
    words = "--port", port, "-np", work.concurrency, "-c", context, *flags.split()
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    command = other.command("llama-server", *words)
    with (
        tempfile.TemporaryDirectory() as folder,  # for the server's log
        subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as process,
    ):
        try:
            while not await temporary.is_ready(session, url, has_router=False):
                if process.poll() is not None:
                    raise SystemExit(f"This failed: {' '.join(map(str, process.args))}")
                await asyncio.sleep(0.1)
            yield url
        finally:
            process.kill()


async def measure(
    session: aiohttp.ClientSession, url: str, work: Work, seed: object, model: str = DEFAULT_MODEL
) -> dict[str, Any]:
    tokenizer, rng = Tokenizer(locate(model, weights=False)), random.Random(str(seed))
    prompts = RandomDataset(work.prompt, work.generated).draw(tokenizer, work.requests, rng)
    # The requests use sampling, because greedy streams from random prompts use the same experts.
    settings = {"temperature": 1, "top_k": 40, "ignore_eos": True}
    load, endpoint = (
        Load(concurrency=work.concurrency, progress_bar=False),
        Endpoint(f"{url}/v1/completions", settings),
    )
    timings, duration = await load.run(session, endpoint, prompts, rng)
    if errors := [timing.error for timing in timings if timing.error]:
        raise SystemExit(f"{len(errors)} requests to {url} failed: {errors[0]}")
    return report.summarize(timings, duration, {}, [])


async def alternate(
    session: aiohttp.ClientSession,
    servers: Mapping[str, AbstractAsyncContextManager[str]],
    work: Work,
    rounds: Mapping[str, int],
    peers: Sequence[peer.Peer] = (),
) -> Figures:
    """Gives the same load to each server and peer in turn, for its own rounds. A peer starts anew
    for each round, because what earlier requests leave in its KV cache can slow it down."""
    figures: Figures = {name: {column: [] for column in COLUMNS} for name in rounds}
    by_name = {other.name: other for other in peers}
    async with contextlib.AsyncExitStack() as stack:
        urls = {name: await stack.enter_async_context(each) for name, each in servers.items()}
        for url in urls.values():
            await measure(session, url, Work(512, 8, 1, 1), "warm-up")

        async def run(name: str, number: int) -> dict[str, Any]:
            if name in urls:
                return await measure(session, urls[name], work, number)
            async with peer_server(session, by_name[name], work, PEER_FLAGS[name]) as url:
                await measure(session, url, Work(32, 8, 1, 1), "warm-up")
                return await measure(session, url, work, number)

        for number in range(max(rounds.values())):
            for name in (each for each in rounds if number < rounds[each]):
                result = await run(name, number)
                print(name, *(result[column] for column in COLUMNS), file=sys.stderr)
                for column, values in figures[name].items():
                    values.append(result[column])
    return figures


def print_table(figures: Figures) -> None:
    first = next(iter(figures.values()))
    print("After a colon is the first row's figure over that row's.\n")
    print(f"| Server | {' | '.join(COLUMNS.values())} |\n" + "| --- " * (1 + len(COLUMNS)) + "|")
    for name, each in figures.items():
        cells = (
            spread(values, 1)
            + f": {spread(ratios(first[column], values), 2)}" * (each is not first)
            for column, values in each.items()
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


async def compare(arguments: argparse.Namespace, work: Work) -> Figures:
    peer_rounds = min(arguments.rounds, arguments.peer_rounds)
    async with client.new_session(None) as session:
        servers = {
            "split": temporary.running(session, ["up", *MODEL]),
            "colocated": temporary.running(session, ["serve", *MODEL]),
        }
        others = peer.peers(arguments, peer.gguf_file(arguments, DEFAULT_MODEL, "Q8_0"))
        others = [each for each in others if each.name in arguments.peers]
        rounds = dict.fromkeys(servers, arguments.rounds)
        if work.concurrency > 1 and peer_rounds:
            rounds |= {each.name: peer_rounds for each in others}
        return await alternate(session, servers, work, rounds, others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    parser.add_argument("--peers", nargs="*", choices=PEER_FLAGS, default=list(PEER_FLAGS))
    parser.add_argument("--peer-rounds", type=int, default=5, help="theirs take the longest")
    parser.add_argument("--loads", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.loads:
        print(f"\nThe {name} load.", end=" ")
        print_table(asyncio.run(compare(arguments, WORKS[name])))


if __name__ == "__main__":
    main()
