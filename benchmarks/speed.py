"""Compares Baton's engine with llama.cpp and ik_llama.cpp, on the same weights and cores.

Every peer first runs with each of its settings. The fastest then alternates with Baton.
"""

import argparse
import functools
import gc
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from matplotlib.figure import Figure

from baton.cli.up import DEFAULT_MODEL
from baton.shared.engine import multi_step
from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.moe import MoE
from benchmarks import peer
from benchmarks.figures import ratios, spread
from benchmarks.inprocess import InProcess
from benchmarks.limits import Limits, binding

PREFILL, DECODE = 0, 1  # in a pair of rates
LONG = 2048


@dataclass(frozen=True, eq=False)
class Work:
    streams: int
    prompt: int
    generated: int
    rows: dict[int, str]

    @property
    def is_long(self) -> bool:
        return self.streams * self.prompt > LONG


WORKS = {
    "prefill": Work(1, 512, 1, {PREFILL: "Prefill of 512"}),
    "long": Work(1, 4096, 16, {PREFILL: "Prefill of 4,096", DECODE: "Decode at 4,096 of context"}),
    "1": Work(1, 16, 64, {DECODE: "Decode, one stream"}),
    "16": Work(16, 4, 16, {DECODE: "Decode, 16 streams"}),
    "16-long": Work(16, 1024, 16, {DECODE: "Decode, 16 streams at 1,024 of context"}),
    "64": Work(64, 2, 6, {DECODE: "Decode, 64 streams"}),
}
# For each kind of weights, Baton's flags for the checkpoint and the files that the peers may use.
# Any other kind is a type of llama-quantize's, and all three then run that one file.
PRECISIONS = {
    "bf16": ([], ["BF16"]),
    "int8": (["--quantization=w8a8", "--kv-cache-dtype=int8"], ["Q8_0"]),
    "w4a8": (["--quantization=w4a8"], ["Q4_0", "Q4_K_M", "IQ4_XS"]),
}


def settings(other: peer.Peer, work: Work) -> list[str]:
    repack = " -rtr" if other.name == peer.IK and other.kind != "BF16" else ""
    eight_bits = ["-fa on -ctk q8_0 -ctv q8_0"] * work.is_long
    return [each + repack for each in ("-fa on", "-fa off", *eight_bits)]


@functools.cache  # Several kinds of weights may meet the same file.
def trial(other: peer.Peer, flags: str, work: Work) -> tuple[float, float]:
    """A short work takes the best of three runs, because one disturbed run could rule out the
    fastest settings."""
    sizes = work.streams, work.prompt, work.generated
    runs = [other.rates_or_zeros(flags, *sizes) for _ in range(1 if work.is_long else 3)]
    return max(run[PREFILL] for run in runs), max(run[DECODE] for run in runs)


def our_rates(baton: InProcess, work: Work) -> tuple[float, float]:
    baton.measure(baton.random_prompts(1, 32), 1)  # the warm-up that the peers have too
    prompts = baton.random_prompts(work.streams, work.prompt)
    run = baton.measure(prompts, work.generated, sampled=True)
    return run.prefill, run.decode


def experts_in_a_step(baton: InProcess, work: Work) -> float:
    """Returns how many experts a layer reads in a decoding pass, on average."""
    prompts, probe = (
        baton.random_prompts(work.streams, work.prompt),
        baton.engine.executor.expert_loads,
    )
    with mock.patch.object(multi_step, "STEP_SECONDS", 0):  # Then each pass is probed.
        loads = baton.measure(prompts, work.generated, sampled=True, probe=probe).probes
    return float(np.count_nonzero(np.diff(loads, axis=0), axis=2).mean())


def roofline(baton: InProcess, limits: Limits, work: Work, row: int, experts: float) -> float:
    """Returns the tokens a second that would be possible if a step were only matrix products and
    attention."""
    decoder = baton.engine.model.decoder
    attention, moe = decoder.layers[0].attention, decoder.layers[0].feed_forward
    assert isinstance(attention, GroupedAttention) and isinstance(moe, MoE)
    tokens = work.prompt if row == PREFILL else work.streams
    keys = tokens * (work.prompt / 2 if row == PREFILL else work.prompt + work.generated / 2)
    cache, chosen = attention.cache, moe.router.rule.chosen
    dtype = baton.engine.model.precision.cache_dtype
    rate = limits.int8 if dtype == torch.int8 else limits.bf16
    key_bytes = cache.heads * cache.stored_width(dtype) * dtype.itemsize if row == DECODE else 0
    attending = [
        *(limits.product(each, tokens) for each in (*attention.qkv.parts, attention.output.shard)),
        (2 * keys * attention.heads * cache.width / rate, keys * key_bytes / limits.read),
    ]
    routed = [
        limits.product(each, tokens * chosen, experts)
        for each in (*moe.experts.gate_up.parts, moe.experts.down)
    ]
    layers = len(decoder.layers)
    # Of a prompt, only the last token needs the last layer's experts.
    parts = attending * layers + routed * (layers - (row == PREFILL))
    return tokens / binding(*parts, limits.product(decoder.head.shard, work.streams))


@dataclass(frozen=True)
class Row:
    work: str
    weights: str
    ours: list[float]
    theirs: list[float]
    rival: str
    llama_cpp: float
    roofline: float
    rounds_rooflines: list[float]  # with the bandwidth that each round had

    def __str__(self) -> str:
        middle = statistics.median(self.ours)
        cells = [self.work, self.weights, spread(self.ours, 1), spread(self.theirs, 1), self.rival]
        cells += [
            spread(ratios(self.ours, self.theirs), 2),
            f"{middle / self.llama_cpp:.1f}",
            f"{middle / self.roofline:.0%}",
            f"{statistics.median(ratios(self.ours, self.rounds_rooflines)):.0%}",
        ]
        return f"| {' | '.join(cells)} |"


def compare(
    baton: InProcess, peers: list[peer.Peer], work: Work, weights: str, rounds: int
) -> Iterator[Row]:
    def theirs(other: peer.Peer, flags: str) -> tuple[float, float]:
        return other.rates(flags, work.streams, work.prompt, work.generated)

    experts, kernels = experts_in_a_step(baton, work), baton.engine.model.backend.name
    trials = {
        (other, flags): trial(other, flags, work)
        for other in peers
        for flags in settings(other, work)
    }
    for (other, flags), rates in trials.items():
        print(other.name, other.kind, flags, rates, file=sys.stderr)
    best = {row: max(trials, key=lambda each: trials[each][row]) for row in work.rows}
    ours, arounds, others = [], [], defaultdict(list)
    for _ in range(rounds):
        before = Limits.measure(kernels)  # A virtual machine's bandwidth comes and goes.
        ours.append(our_rates(baton, work))
        arounds.append(before.best(Limits.measure(kernels)))
        for rival in set(best.values()):
            others[rival].append(theirs(*rival))
    limits = functools.reduce(Limits.best, arounds)
    print(limits, file=sys.stderr)
    for row, name in work.rows.items():
        own, other = ([rates[row] for rates in runs] for runs in (ours, others[best[row]]))
        llama = max(rates[row] for (each, _), rates in trials.items() if each.name == peer.LLAMA)
        limit, *by_round = (
            roofline(baton, replace(limits, read=each.read), work, row, experts)
            for each in (limits, *arounds)
        )
        rival, flags = best[row]
        file = f", {rival.kind}," if weights == "w4a8" else ""
        which = f"{rival.name}{file} `{flags}`"
        yield Row(name, weights, own, other, which, llama, limit, by_round)


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure((8, 1 + len(rows) / 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Speed over the faster peer's")
    ours = np.array([statistics.median(row.ours) for row in rows])
    leads = np.array([statistics.median(ratios(row.ours, row.theirs)) for row in rows])
    names = [f"{row.work}, {row.weights}" for row in rows]
    axes.barh(names, leads * [row.roofline for row in rows] / ours, color="#ddd", label="Roofline")
    axes.bar_label(axes.barh(names, leads, color="#2f7ed8", label="Baton"), fmt=" %.2f")
    axes.axvline(1, color="black", linestyle=":", label="The faster peer")
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    parser.add_argument("--weights", nargs="+", default=[*PRECISIONS, "Q4_K_M", "IQ4_XS"])
    parser.add_argument("--works", nargs="+", default=list(WORKS), choices=WORKS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=5, help="for the long prompts")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--plot", type=Path)
    arguments, rows = parser.parse_args(), []
    print("| Work | Weights | Baton | Faster peer | Which | Ratio | Over llama.cpp ", end="")
    print("| Of the best roofline | Of its round's |", "| --- " * 9 + "|", sep="\n")
    for weights in arguments.weights:
        flags, kinds = PRECISIONS.get(weights, ([], [weights]))
        files = [peer.gguf_file(arguments, DEFAULT_MODEL, kind) for kind in kinds]
        peers = [other for file in files for other in peer.peers(arguments, file)]
        model = DEFAULT_MODEL if weights in PRECISIONS else str(files[0])
        with InProcess(model, f"--kernels={arguments.kernels}", *flags) as baton:
            gc.freeze()  # as a worker does
            for work in map(WORKS.__getitem__, arguments.works):
                rounds = arguments.long_rounds if work.is_long else arguments.rounds
                for row in compare(baton, peers, work, weights, rounds):
                    print(row, flush=True)
                    rows.append(row)
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
