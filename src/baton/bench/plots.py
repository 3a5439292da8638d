"""Plots of bench results. matplotlib takes a second to load, so import this module only to plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from baton.bench import report
from baton.bench.client import Timing
from baton.bench.sweep import COLUMNS, Trial


def plot_latencies(timings: Sequence[Timing], title: str, path: Path) -> None:
    """Plots the cumulative distribution of each kind of latency."""
    measured = [report.latencies(timing) for timing in timings if timing.error is None]
    figure = Figure((10, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (name, label) in enumerate(report.LATENCIES.items()):
        axes = figure.add_subplot(2, 2, number + 1, title=label, xlabel="ms", ylabel="share below")
        if values := [value for request in measured for value in request[name]]:
            axes.ecdf(values)
            for percentile, style in ((50, "--"), (99, ":")):
                at = float(np.percentile(values, percentile))
                axes.axvline(at, color="gray", linestyle=style, label=f"p{percentile}: {at:.1f} ms")
            axes.legend(loc="lower right")
    figure.savefig(path)


def plot_sweep(trials: Sequence[Trial], title: str, path: Path) -> None:
    figure = Figure((11, 8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (key, label) in enumerate(COLUMNS.items()):
        axes = figure.add_subplot(2, 2, number + 1, title=label, xlabel="requests a second")
        for setup in dict.fromkeys(trial.setup for trial in trials):
            points = [(trial.rate, trial.result[key]) for trial in trials if trial.setup == setup]
            style = "o-" if setup.is_split else "s--"
            axes.plot(*zip(*points, strict=True), style, label=setup.name)
        axes.set_ylim(bottom=0)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)
