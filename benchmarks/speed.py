"""Baton's speed beside llama.cpp: same weights, same cores, alternating runs."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

from baton.cli.up import DEFAULT_MODEL
from benchmarks import peer
from benchmarks.figures import spread
from benchmarks.inprocess import InProcess

PROMPT, GENERATED, STREAMS, STREAM_PROMPT = 512, 64, 16, 16


def works(
    baton: InProcess, llama: peer.LlamaCpp
) -> dict[str, tuple[Callable[[], float], Callable[[bool], float]]]:
    """For each row, how to measure Baton, and the peer with flash attention on or off."""
    return {
        f"Prefill of {PROMPT}": (
            lambda: baton.run(baton.random_prompts(1, PROMPT), 0)[0],
            partial(llama.single_stream, PROMPT, 0),
        ),
        "Decode, one stream": (
            lambda: baton.run(baton.random_prompts(1, 1), GENERATED)[1],
            partial(llama.single_stream, 0, GENERATED),
        ),
        f"Decode, {STREAMS} streams": (
            lambda: baton.run(baton.random_prompts(STREAMS, STREAM_PROMPT), GENERATED // 2)[1],
            partial(llama.streams, STREAMS, STREAM_PROMPT, GENERATED // 2),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peer.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kernels", default="auto")
    arguments = parser.parse_args()
    print("| Work | Weights | Baton | llama.cpp | Ratio |\n| --- | --- | --- | --- | --- |")
    for name, quantization in (("int8", ["--quantization=w8a8"]), ("bf16", [])):
        llama = peer.LlamaCpp.of(arguments, DEFAULT_MODEL, quantized=bool(quantization))
        engine = InProcess(DEFAULT_MODEL, *quantization, f"--kernels={arguments.kernels}")
        for work, (ours, theirs) in works(engine, llama).items():
            ours()  # to warm up, as the peer does by itself
            flash = max((False, True), key=theirs)
            rounds = [(ours(), theirs(flash)) for _ in range(arguments.rounds)]
            baton, other = [rate for rate, _ in rounds], [rate for _, rate in rounds]
            ratio = statistics.median(baton) / statistics.median(other)
            rates = f"{spread(baton, 1)} | {spread(other, 1)}"
            print(f"| {work} | {name} | {rates} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
