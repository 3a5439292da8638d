"""Measures expert balancing on the default model, with 8 ranks and 8 redundant experts."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from baton.cli.up import DEFAULT_MODEL
from benchmarks.inprocess import InProcess

LENGTH = 512  # A prompt of this length is one step.


def reference(half: int) -> str:
    """Returns the opening of every other long section of Python's language reference."""
    sections = [text[:2500] for _, text in sorted(topics.items()) if len(text) > 2500]
    return "\n".join(sections[half::2])


def imbalance_after(texts: list[str], steps: int, redundant: int | None) -> float:
    """Returns the busiest rank's load divided by the mean, on the last text. With `redundant`
    experts, the balancer places the experts anew after each text."""
    flags = [DEFAULT_MODEL, "-q", "w8a8", "-tp", "8", "-ep"]
    if redundant is not None:
        config = {"window_size": steps, "step_interval": steps, "num_redundant_experts": redundant}
        flags += ["--enable-eplb", *(f"--eplb-config.{k}={v}" for k, v in config.items())]
    with InProcess(*flags) as baton:
        for text in texts:
            tokens = baton.tokenizer.encode(text)
            if len(tokens) < steps * LENGTH:
                raise SystemExit(f"A text has {len(tokens)} tokens. Lower --steps.")
            baton.measure([tokens[i * LENGTH :][:LENGTH] for i in range(steps)], 0)
        assert baton.engine.executor.balancer is not None
        return baton.engine.executor.balancer.imbalance


def before_and_after(held_out: str, steps: int) -> tuple[float, float]:
    fitted = reference(0)
    return imbalance_after([held_out], steps, None), imbalance_after([fitted, held_out], steps, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="to measure on (default: the other sections)")
    parser.add_argument("--steps", type=int, default=14, help=f"of {LENGTH} tokens, for each text")
    arguments = parser.parse_args()
    held_out = arguments.text.read_text() if arguments.text else reference(1)
    before, after = before_and_after(held_out, arguments.steps)
    removed = (before - after) / (before - 1)
    print(
        f"Busiest rank over the mean: {before:.3f}, then {after:.3f}. Excess removed: {removed:.0%}"
    )


if __name__ == "__main__":
    main()
