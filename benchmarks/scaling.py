"""Estimates how a decode step of the large families would scale to many cores, on one core.

The kernels divide their work as they would for that many threads, and time each piece
(csrc/survey.h). The pieces are then dealt out on paper. docs/scaling.md says what this leaves out.
"""

import argparse
import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch

from baton.cli.up import DEFAULT_MODEL
from baton.shared.kv.layout import MemoryLayout
from baton.shared.layers.decoder import Layer
from baton.shared.models.packed_cache import cache_folder
from baton.shared.models.precision import Precision
from baton.shared.ops.batch import Batch, StateSegment, WindowBlocks
from baton.shared.ops.interface import Draw
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import Library, Value, usable_instruction_sets
from baton.shared.ops.native.recording import Recording
from benchmarks.inprocess import InProcess
from benchmarks.random_layers import EMBEDDED, random_decoder

BLOCK = 16
_CACHE_BYTES = 1 << 26  # Writing this much clears the processor's caches.
_PIECE, _JOIN = -1, -2  # as in csrc/survey.h


class Shape(NamedTuple):
    depth: int
    settings: Mapping[str, Any]  # Those left out are transformers' defaults for the family.


def _shape(depth: int, built: int, family: str, **settings: Any) -> Shape:
    return Shape(depth, {"model_type": family, "num_hidden_layers": built, **settings})


MODELS = {
    "Qwen3-30B-A3B": _shape(48, 2, "qwen3_moe", head_dim=128),
    "Qwen3.6-35B-A3B": _shape(40, 4, "qwen3_5_moe_text"),
    "gpt-oss-120b": _shape(36, 2, "gpt_oss"),
    "Qwen3-235B-A22B": _shape(
        *(94, 1, "qwen3_moe"),
        head_dim=128,
        hidden_size=4096,
        num_attention_heads=64,
        moe_intermediate_size=1536,
    ),
    "DeepSeek-V3": _shape(61, 1, "deepseek_v3", first_k_dense_replace=0),
}


@dataclass
class Timing:
    """One kernel call: its seconds outside parallel loops, and those of each loop's pieces."""

    name: str
    repeats: float  # in a step of the whole model
    serial: float
    loops: list[list[float]]

    def seconds(self, cores: int, barrier: float) -> float:
        loops = (busiest(each, cores) + barrier * (len(each) > 1) for each in self.loops)
        return self.repeats * (self.serial + sum(loops))


def busiest(pieces: list[float], cores: int) -> float:
    """Returns when the last piece ends, if each goes to the core that is free first."""
    ends = [0.0] * cores
    for piece in pieces:
        heapq.heapreplace(ends, ends[0] + piece)
    return max(ends)


class Survey:
    """Times the kernel calls of the programs that it has labelled."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._calls: list[tuple[str, float]] = []  # by label
        self._repeats = 1.0

    def label(self, name: str) -> int:
        self._calls.append((name, self._repeats))
        return len(self._calls) - 1

    @contextmanager
    def labelling(self, layer_repeats: float) -> Iterator[None]:
        """Puts a mark before each kernel call that is recorded meanwhile."""
        add = Recording.add

        def labelled(recording: Recording, kernel: str, *values: Value) -> None:
            name, out = kernel, values[-1]
            if kernel.endswith("matmul") and isinstance(out, torch.Tensor):
                name = "product to " + " x ".join(map(str, out.shape[1:]))
            if self._calls and self._calls[-1][1] != self._repeats:
                add(recording, "finish_rows")  # Or waiting work would be repeated as this is.
            add(recording, "survey_mark", self.label(name))
            add(recording, kernel, *values)

        def repeated(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            def call(*arguments: object) -> torch.Tensor:
                with mock.patch.object(self, "_repeats", layer_repeats):
                    return method(*arguments)

            return call

        halves = {"attend": repeated(Layer.attend), "transform": repeated(Layer.transform)}
        with mock.patch.object(Recording, "add", labelled), mock.patch.multiple(Layer, **halves):
            yield

    def mark(self, name: str) -> None:
        self._library.call("survey_mark", 0, self.label(name))

    def run(self, work: Callable[[], None], threads: int) -> list[Timing]:
        log = torch.full((1 << 17, 2), -1, dtype=torch.float64)
        self._library.call("survey", 0, threads, log)
        try:
            work()
            self.mark("end")
        finally:
            self._library.call("survey", 0, 0, None)
        marks, times = log[log[:, 1] >= 0].T
        gaps = times.diff()
        gaps -= gaps.min()  # which is the cost of a mark
        timings: list[Timing] = []
        previous = _JOIN
        for mark, seconds in zip(marks.int().tolist(), gaps.tolist(), strict=False):
            if mark >= 0:
                timings.append(Timing(*self._calls[mark], 0, []))
            if mark != _PIECE:
                timings[-1].serial += seconds
            elif previous == _PIECE:
                timings[-1].loops[-1].append(seconds)
            else:
                timings[-1].loops.append([seconds])
            previous = mark
        return timings


class DecodeStep:
    """A forward pass of some layers for up to `most` streams, and then top-p sampling."""

    def __init__(
        self, shape: Shape, backend: NativeBackend, precision: Precision, most: int, context: int
    ) -> None:
        decoder = random_decoder(shape.settings, backend, precision)
        self._backend, self._context, self._blocks = backend, context, context // BLOCK + 1
        self._survey = Survey(backend._library)
        memory = MemoryLayout(decoder.caches, decoder.state, precision.cache_dtype)
        slots = most * self._blocks * BLOCK
        caches = {spec: backend.new_cache(spec, slots, memory.dtype) for spec in memory.caches}
        if state := decoder.state:
            caches[state.cache] = backend.new_cache(state.cache, most * state.layers, torch.float32)
        for cache in caches.values():
            cache.storage.zero_()  # Untouched pages would all be the same memory.
        self._states = caches[state.cache].storage if state else torch.empty(0)
        self._other_memory = torch.empty(_CACHE_BYTES, dtype=torch.uint8)
        with self._survey.labelling(shape.depth / len(decoder.layers)):
            self._program = backend.prepare(decoder.logits, caches, most)

    def timings(self, streams: int, threads: int) -> list[Timing]:
        """It computes the same every time, and so has the same pieces."""
        torch.manual_seed(0)
        self._states.zero_()
        self._other_memory.zero_()
        batch = Batch(BLOCK)
        for n in range(streams):
            blocks = list(range(n * self._blocks, (n + 1) * self._blocks))
            state, window = StateSegment(self._context + 1, n, n), WindowBlocks(0, blocks)
            batch.add([n], self._context, blocks, 1, segments=[state], window=window)

        def step() -> None:
            logits = self._program(batch)
            self._survey.mark("python")
            logits.normal_(std=3)  # A head of one repeated tile would give ties.
            self._survey.mark("sample")
            self._backend.sample(logits, [Draw(1, 0, 0.95, 0, 0.5)] * streams)

        return [each for each in self._survey.run(step, threads) if each.name != "python"]


def python_seconds(streams: list[int]) -> dict[int, float]:
    """Returns the CPU time of a step outside the kernels, for each number of streams. It takes a
    real model, because the Python is slow mostly for finding the processor's caches cold."""
    inside = 0.0

    def timed(function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            nonlocal inside
            start, result = time.thread_time(), function(*arguments)
            inside += time.thread_time() - start
            return result

        return call

    def median_step(baton: InProcess, count: int) -> float:
        prompts, steps = baton.random_prompts(count, 1), max(4, 32 // count)
        run = baton.measure(
            prompts, steps, sampled=True, probe=lambda: time.process_time() - inside
        )
        return float(torch.tensor(run.probes, dtype=torch.float64).diff().median())

    flags = "--quantization=w8a8", "--threads=1", "--num-scheduler-steps=1"
    with (
        mock.patch.object(Recording, "play", timed(Recording.play)),
        mock.patch.object(Library, "call", timed(Library.call)),
        InProcess(DEFAULT_MODEL, *flags, f"--max-num-seqs={max(streams)}") as baton,
    ):
        return {count: median_step(baton, count) for count in streams}


def seconds_by_name(rounds: list[list[Timing]], cores: int, barrier: float) -> dict[str, float]:
    """Each piece counts with its best time, because other programs can only add to it."""
    total: defaultdict[str, float] = defaultdict(float)
    for same in zip(*rounds, strict=True):
        loops = zip(*(each.loops for each in same), strict=True)
        pieces = [list(map(min, zip(*loop, strict=True))) for loop in loops]
        best = replace(same[0], serial=min(each.serial for each in same), loops=pieces)
        total[best.name] += best.seconds(cores, barrier)
    return total


def cells(step: DecodeStep, streams: int, python: float, options: argparse.Namespace) -> list[str]:
    cores = options.cores
    rounds = [[step.timings(streams, n) for n in (1, cores)] for _ in range(options.rounds)]
    whole, divided = map(list, zip(*rounds, strict=True))
    one = seconds_by_name(whole, 1, 0) | {"Python": python}
    many = seconds_by_name(divided, cores, options.barrier / 1e6) | {"Python": python}
    pieces = {each.name: max(map(len, each.loops), default=1) for each in divided[0]}
    alone, together = sum(one.values()), sum(many.values())
    losses = sorted(((many[name] - one[name] / cores, name) for name in many), reverse=True)
    worst = (
        f"{name} ({pieces.get(name, 1)}) {100 * lost / together:.0f}%"
        for lost, name in losses[: options.losses]
    )
    efficiency = f"{100 * alone / cores / together:.0f}%"
    return [f"{1e3 * alone:,.0f}", f"{1e3 * together:.1f}", efficiency, ", ".join(worst)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--cores", type=int, default=64)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--quantization", choices=("w4a8", "w8a8"), default="w4a8")
    parser.add_argument("--barrier", type=float, default=5, help="µs to start and join a loop")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--losses", type=int, default=3, help="how many to list")
    options = parser.parse_args()
    if max(options.streams) > EMBEDDED:
        parser.error(f"--streams must be at most {EMBEDDED}")
    torch.set_num_threads(1)
    python = python_seconds(options.streams)
    print("Python:", ", ".join(f"{1e3 * each:.2f} ms for {n}" for n, each in python.items()))
    backend = NativeBackend(usable_instruction_sets()[0])
    backend.tune(cache_folder())
    precision = Precision(torch.bfloat16, options.quantization, torch.int8)
    print(f"\n| Model | Streams | One core, ms | {options.cores} cores, ms | Efficiency ", end="")
    print("| Largest losses, with their pieces |\n" + "| --- " * 6 + "|")
    for name in options.models:
        step = DecodeStep(MODELS[name], backend, precision, max(options.streams), options.context)
        for streams in options.streams:
            row = cells(step, streams, python[streams], options)
            print(f"| {name} | {streams} | {' | '.join(row)} |", flush=True)
        del step


if __name__ == "__main__":
    main()
