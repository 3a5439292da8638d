"""Serves random weights of a large model's shape from a GGUF file with `baton up`, in turn with the
peers. Each program starts anew in every round, because 24 GB of memory hold only one of them."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import psutil

from baton import client
from baton.supervisor import temporary
from benchmarks import peer, random_gguf
from benchmarks.figures import spread
from benchmarks.serving import Work, measure
from benchmarks.shapes import MODELS

ONE, MANY = Work(512, 32, 1, 1), Work(4, 24, 16, 16)
OURS = "`baton up`"

Rates = tuple[float, ...]  # in tokens a second: of prefill, of one stream and of 16


@dataclass
class Peak:
    """The most memory that the servers had at once, in bytes."""

    proportional: int = 0  # It counts a shared page once.
    private: int = 0  # It leaves out the mapped files, which the system can drop and read again.

    def sample(self) -> None:
        try:
            processes = psutil.Process().children(recursive=True)
            rollups = [Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in processes]
        except OSError:  # A process has just ended.
            return
        lines = [line.split() for rollup in rollups for line in rollup.splitlines()]
        every, anonymous = (
            1024 * sum(int(line[1]) for line in lines if line[0] == name)
            for name in ("Pss:", "Pss_Anon:")
        )
        self.proportional, self.private = (
            max(self.proportional, every),
            max(self.private, anonymous),
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        def watch() -> None:
            while not done.wait(2):
                self.sample()

        done, thread = Event(), Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def __str__(self) -> str:
        return (
            f"{self.proportional / 1e9:.1f} GB, of which {self.private / 1e9:.1f} GB are no file's"
        )


async def first_start(file: Path) -> None:
    start, peak, words = time.perf_counter(), Peak(), ["up", str(file)]
    with peak.watching():
        async with client.new_session(None) as session, temporary.running(session, words):
            print(f"First start: {time.perf_counter() - start:.0f} s, and at most {peak}")


async def own_rates(file: Path) -> Rates:
    start, peak, words = time.perf_counter(), Peak(), ["up", str(file)]
    async with client.new_session(None) as session, temporary.running(session, words) as url:
        seconds = time.perf_counter() - start
        for turn in range(2):  # The first brings the weights into memory.
            one, many = [
                await measure(session, url, work, (turn, work), random_gguf.TOKENIZER)
                for work in (ONE, MANY)
            ]
            peak.sample()
    print(f"Later start: {seconds:.0f} s, and serving takes at most {peak}", flush=True)
    prefill = ONE.prompt / one["median_ttft_ms"]
    decode = 1 / one["median_tpot_ms"], MANY.concurrency / many["median_itl_ms"]
    return tuple(1000 * rate for rate in (prefill, *decode))


def peer_rates(other: peer.Peer, flags: str) -> Rates:
    one = other.rates_or_zeros(flags, 1, ONE.prompt, ONE.generated)
    # ik_llama.cpp aborts on many streams if the model has recurrent layers.
    return *one, other.rates_or_zeros(flags, MANY.concurrency, MANY.prompt, MANY.generated)[1]


def report(rounds: dict[str, list[Rates]]) -> None:
    """In each column, the best peer is the one with the highest median."""
    print("\n| Server | Prefill of 512 | One stream | 16 streams |\n" + "| --- " * 4 + "|")
    columns = {name: list(zip(*rates, strict=True)) for name, rates in rounds.items()}
    for name, own in columns.items():
        _print_row(name, (spread(each, 1) if any(each) else "Fails" for each in own))
    ours = columns.pop(OURS)
    best = (max(each, key=statistics.median) for each in zip(*columns.values(), strict=True))
    pairs = zip(ours, best, strict=True)
    _print_row("Over the best peer", (_lead(*pair) for pair in pairs))


def _lead(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Leaves out the rounds in which the peer failed."""
    return spread([own / other for own, other in zip(ours, theirs, strict=True) if other], 2)


def _print_row(name: str, cells: Iterable[object]) -> None:
    print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    parser.add_argument("--model", choices=MODELS, default="Qwen3-30B-A3B")
    parser.add_argument("--layers", type=int, help="(default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--flash-attention", nargs="+", default=["on", "off"], help="the peers'")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    layers = arguments.layers or model.layers
    file = arguments.gguf_dir / f"random-{arguments.model}-{layers}-{model.mixture}.gguf"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        random_gguf.write(partial := file.with_suffix(".partial"), model, layers)
        partial.rename(file)
    print(f"The file has {file.stat().st_size / 1e9:.2f} GB.", flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.gguf_dir) as cache:
        os.environ["BATON_CACHE_DIR"] = cache
        asyncio.run(first_start(file))
        packed = sum(each.stat().st_size for each in Path(cache).rglob("*") if each.is_file())
        rounds: dict[str, list[Rates]] = defaultdict(list)
        for _ in range(arguments.rounds):
            rounds[OURS].append(asyncio.run(own_rates(file)))
            for other in reversed(peer.peers(arguments, file)):  # The faster one runs next to ours.
                for attention in arguments.flash_attention:
                    flags = f"-fa {attention}" + " -rtr" * (other.name == peer.IK)
                    rounds[f"{other.name} `{flags}`"].append(peer_rates(other, flags))
    report(rounds)
    print(f"\nThe packed weights have {packed / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
