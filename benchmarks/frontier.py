"""Plots throughput against the p99 gap between tokens, for colocated servers with each size of
chunk and for splits with each share for decode. All serve the default model in int8."""

import argparse
import asyncio
import contextlib
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

from baton import client
from baton.supervisor import temporary
from benchmarks.figures import ratios, spread
from benchmarks.serving import MODEL, WORKS, Work, measure

COLUMNS = "output_throughput", "p99_itl_ms", "median_ttft_ms"
DEFAULT = "Split, default"
Figures = dict[str, dict[str, list[float]]]  # by setup and column, one for each round


async def compare(setups: dict[str, list[str]], work: Work, rounds: int) -> Figures:
    figures: Figures = {name: {column: [] for column in COLUMNS} for name in setups}
    async with client.new_session(None) as session, contextlib.AsyncExitStack() as stack:
        urls = {}
        for name, words in setups.items():
            urls[name] = await stack.enter_async_context(temporary.running(session, words))
            await measure(session, urls[name], Work(512, 8, 1, 1), "warm-up")
        for number in range(rounds):
            for name, url in urls.items():
                result = await measure(session, url, work, number)
                print(name, *(result[column] for column in COLUMNS), file=sys.stderr)
                for column, values in figures[name].items():
                    values.append(result[column])
    return figures


def plot(figures: Figures, path: Path) -> None:
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="p99 gap between tokens, ms", ylabel="Output tokens a second")
    for kind, offset in (("Colocated", (2, -13)), ("Split", (-38, 7))):
        points = sorted(
            (*(statistics.median(each[column]) for column in COLUMNS[1::-1]), name)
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
    setups = {DEFAULT: ["up", *MODEL]}
    for share in given.shares:
        setups[f"Split, share {share}"] = ["up", *MODEL, f"--decode-share={share}"]
    for size in given.chunks:
        setups[f"Colocated, chunks of {size}"] = [
            "serve",
            *MODEL,
            f"--max-num-batched-tokens={size}",
        ]
    figures = asyncio.run(compare(setups, WORKS[given.load], given.rounds))
    print("After a colon is the default split's figure over that row's.\n")
    print(
        "| Server | Output tokens a second | p99 gap, ms | First token, ms |\n" + "| --- " * 4 + "|"
    )
    for name, each in figures.items():
        cells = (
            f"{spread(values, 1)}: {spread(ratios(figures[DEFAULT][column], values), 2)}"
            for column, values in each.items()
        )
        print(f"| {name} | {' | '.join(cells)} |")
    if given.plot:
        plot(figures, given.plot)


if __name__ == "__main__":
    main()
