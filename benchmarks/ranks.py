"""Compares two ranks of one thread each with one process of two threads, on the default model."""

import argparse
from pydoc_data.topics import topics

from baton.cli.up import DEFAULT_MODEL
from benchmarks.figures import spread
from benchmarks.inprocess import InProcess

LAYOUTS = "-tp 2 -ep", "-tp 2", "-dp 2 -ep", "-tp 2 -ep --disable-custom-all-reduce"


def rates(baton: InProcess) -> tuple[float, float]:
    """Returns the rates of prefill and of decoding 16 streams. The text is real, because routing
    depends on it."""
    tokens = baton.tokenizer.encode(topics["specialnames"])
    return (
        baton.measure([tokens[:512], tokens[512:1024]], 0).prefill,
        baton.measure([tokens[i * 100 :][:16] for i in range(16)], 32).decode,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["w8a8", "w4a8"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--layout", action="append", help="flags; may be repeated")
    arguments = parser.parse_args()
    model = [DEFAULT_MODEL, *(["-q", arguments.quantization] if arguments.quantization else [])]
    print("| Layout | Prefill | Decode, 16 streams |\n| --- | --- | --- |")
    with InProcess(*model, "--threads=2") as single:
        for layout in arguments.layout or LAYOUTS:
            with InProcess(*model, "--threads=1", *layout.split()) as pair:
                rounds = [(rates(pair), rates(single)) for _ in range(1 + arguments.rounds)]
            warm = rounds[1:]
            cells = [spread([two[work] / one[work] for two, one in warm], 2) for work in range(2)]
            print(f"| `{layout}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
