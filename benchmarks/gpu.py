"""Times the Triton back end at Qwen3-30B-A3B's shape, beside the torch back end and transformers.

Each engine has a process of its own, and a share of the time plus what those before it left over.
Whatever it has measured by then is reported.
"""

import argparse
import json
import subprocess
import sys
import time
from typing import NamedTuple

import torch

from benchmarks.gpu_engines import Shape, seconds_of

TINY = Shape(1, 64, 2, 1, 32, 4, 2, 32, 256, streams=3, context=32, prompt=24)
ENGINES = {  # with their seconds. Triton's come last, since they may need more to compile.
    ("torch", "bf16"): 35,
    ("torch", "int8"): 50,
    ("transformers", "eager"): 45,
    ("transformers", "compiled"): 130,
    ("triton", "bf16"): 65,
    ("triton", "int8"): 65,
}
# On an H100: the share of the memory's roofline, that of the matrix rate, and times transformers.
DECODE_TARGET, PREFILL_TARGET, RATIO_TARGET = 0.45, 0.30, 3

Timings = dict[str, dict[str, float]]  # by load


class Ceilings(NamedTuple):
    bytes: float  # read and written in a second
    operations: float  # in a second, in bf16

    @classmethod
    def measure(cls, device: str) -> "Ceilings":
        side = 8192 if device == "cuda" else 128
        a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
        source, target = torch.randn(2, 8 * side * side, device=device)
        copy = seconds_of(lambda: target.copy_(source), device)
        return cls(2 * source.nbytes / copy, 2 * side**3 / seconds_of(lambda: a @ b, device))


def timings_of(engine: tuple[str, str], device: str, shape: Shape, limit: float | None) -> Timings:
    command = [sys.executable, "-m", "benchmarks.gpu_engines", *engine, device, *map(str, shape)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit)
        output, problem = done.stdout, done.returncode and f"failed with status {done.returncode}"
    except subprocess.TimeoutExpired as expired:
        output, problem = expired.stdout or b"", f"was stopped after {limit:.0f} s"
    if problem:
        print(f"{' '.join(engine)} {problem}.", flush=True)
    lines = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    return {line["load"]: line for line in lines}


def report(results: dict[tuple[str, str], Timings], shape: Shape, ceilings: Ceilings) -> None:
    print("\n| Load | Engine | Tokens/s | Of the ceiling | Times transformers | H100 targets |")
    print("| --- " * 6 + "|")
    for load, (sequences, cached, new) in shape.loads.items():
        own = {engine: timings[load] for engine, timings in results.items() if load in timings}
        theirs = [each["seconds"] for engine, each in own.items() if engine[0] == "transformers"]
        has_fastest = ("transformers", "compiled" if cached else "eager") in own
        unit, target = ("bytes", DECODE_TARGET) if cached else ("operations", PREFILL_TARGET)
        for engine, timing in own.items():
            seconds = timing["seconds"]
            share = timing.get(unit, 0) / seconds / getattr(ceilings, unit)
            ratio = min(theirs, default=0) / seconds
            verdict = "met" if share >= target and ratio >= RATIO_TARGET else "missed"
            if not has_fastest and share >= target:
                verdict = "unknown, because transformers did not finish"
            cells = (
                *(load, " ".join(engine), f"{sequences * new / seconds:,.1f}"),
                f"{share:.0%}" if share else "",
                f"{ratio:.2f}" if ratio else "",
                verdict if engine[0] == "triton" else "",
            )
            print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that this program runs")
    parser.add_argument("--layers", type=int, default=Shape().layers, help="fewer for a small GPU")
    parser.add_argument("--patient", action="store_true", help="lift the engines' time limits")
    given = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not given.tiny:
        sys.exit("There is no GPU. --tiny runs a toy model in Triton's interpreter.")
    shape, ceilings = TINY if given.tiny else Shape(given.layers), Ceilings.measure(device)
    torch.cuda.empty_cache()
    name = torch.cuda.get_device_name() if device == "cuda" else "This CPU"
    print(
        f"{name} copies {ceilings.bytes / 1e9:,.0f} GB/s, which is the ceiling of decode, and "
        f"multiplies bf16 at {ceilings.operations / 1e12:.3g} TFLOP/s, which is that of prefill.\n"
        f"{shape}",
        flush=True,
    )
    results, deadline = {}, time.monotonic()
    for engine, seconds in ENGINES.items():
        deadline += seconds
        limit = None if given.patient or given.tiny else deadline - time.monotonic()
        results[engine] = timings_of(engine, device, shape, limit)
    report(results, shape, ceilings)
    if given.tiny:
        print("\nThese are a toy's figures. They say nothing of speed.")
    if any(len(results[engine]) < len(shape.loads) for engine in ENGINES if engine[0] == "triton"):
        sys.exit("The Triton back end did not finish every load.")


if __name__ == "__main__":
    main()
