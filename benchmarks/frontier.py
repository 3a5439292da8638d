"""Plots throughput against the p99 gap between tokens, for colocated servers with each size of
chunk and for splits with each share for decode. All serve the default model in int8."""

import argparse
import asyncio
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from baton import client
from baton.supervisor import temporary
from benchmarks.serving import MODEL, WORKS, Figures, Work, alternate, print_table


async def compare(setups: dict[str, list[str]], work: Work, rounds: int) -> Figures:
    async with client.new_session(None) as session:
        servers = {name: temporary.running(session, words) for name, words in setups.items()}
        return await alternate(session, servers, work, dict.fromkeys(servers, rounds))


def plot(figures: Figures, path: Path) -> None:
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="p99 gap between tokens, ms", ylabel="Output tokens a second")
    for kind, offset in (("Colocated", (-52, 7)), ("Split", (2, -13))):
        points = sorted(
            (median(each["p99_itl_ms"]), median(each["output_throughput"]), name)
            for name, each in figures.items()
            if name.startswith(kind)
        )
        gaps, rates, _ = zip(*points, strict=True)
        axes.plot(gaps, rates, "o-", label=kind)
        for gap, rate, name in points:
            label = name.partition(", ")[2]
            axes.annotate(label, (gap, rate), offset, textcoords="offset points", fontsize=8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.margins(0.12)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--load", choices=WORKS, default="short")
    add("--chunks", nargs="*", default=["32", "64", "128", "256", "512"])
    add("--shares", nargs="*", default=["0.25", "0.5"])
    add("--rounds", type=int, default=5)
    add("--plot", type=Path)
    given = parser.parse_args()
    setups = {"Split, default": ["up", *MODEL]}
    for share in given.shares:
        setups[f"Split, share {share}"] = ["up", *MODEL, f"--decode-share={share}"]
    for size in given.chunks:
        setups[f"Colocated, chunks of {size}"] = [
            "serve",
            *MODEL,
            f"--max-num-batched-tokens={size}",
        ]
    figures = asyncio.run(compare(setups, WORKS[given.load], given.rounds))
    print_table(figures)
    if given.plot:
        plot(figures, given.plot)


if __name__ == "__main__":
    main()
