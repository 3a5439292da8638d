"""Compares the int8 KV cache with the bf16 one at 4,096 tokens, on the default model in w8a8."""

import argparse

from baton.cli.up import DEFAULT_MODEL
from benchmarks.figures import ratios, spread
from benchmarks.inprocess import InProcess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    wide, narrow = (
        InProcess(DEFAULT_MODEL, "--quantization=w8a8", f"--kv-cache-dtype={each}")
        for each in ("bfloat16", "int8")
    )
    with wide, narrow:
        for engine in (wide, narrow):
            engine.measure(engine.random_prompts(1, 512), 8)
        runs = [
            [
                each.measure(each.random_prompts(1, 4096), 64, sampled=True)
                for each in (wide, narrow)
            ]
            for _ in range(rounds)
        ]
    print("| Work | bf16 cache | int8 cache | Ratio |\n" + "| --- " * 4 + "|")
    for row, name in enumerate(("Prefill of 4,096", "Decode at 4,096 of context")):
        before, after = ([run[row] for run in each] for each in zip(*runs, strict=True))
        cells = name, spread(before, 1), spread(after, 1), spread(ratios(after, before), 2)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
