"""The setups that `baton bench split` compares, and its verdict on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
MOST_DIVISIONS = 7
MARGIN = 1.05  # A split is harder to operate, so it is recommended only if it wins by this factor.
COLUMNS = {
    "request_goodput": "Goodput (req/s)",
    "p99_ttft_ms": "P99 TTFT (ms)",
    "p99_tpot_ms": "P99 TPOT (ms)",
    "p99_itl_ms": "P99 ITL (ms)",
}


@dataclass(frozen=True)
class Setup:
    name: str
    command: str
    flags: tuple[str, ...]

    @property
    def is_split(self) -> bool:
        return self.command == "up"


@dataclass(frozen=True)
class Trial:
    setup: Setup
    rate: float
    result: Mapping[str, Any]

    @property
    def goodput(self) -> float:
        return float(self.result["request_goodput"])

    def row(self) -> str:
        goodput, *tails = (self.result[key] for key in COLUMNS)
        figures = [f"{self.rate:.3g}", f"{goodput:.3g}", *(f"{tail:,.0f}" for tail in tails)]
        failed = f"  ({self.result['failed']} failed)" if self.result["failed"] else ""
        return _row(self.setup.name, figures) + failed


def header() -> str:
    return _row("Setup", ["Rate (req/s)", *COLUMNS.values()])


def _row(name: str, cells: Sequence[str]) -> str:
    return f"{name:<28}" + "".join(f"{cell:>17}" for cell in cells)


def colocated(chunk: int) -> Setup:
    return Setup(f"colocated, chunks of {chunk}", "serve", (f"--max-num-batched-tokens={chunk}",))


def split(decode_share: float | None, cores: int) -> Setup:
    if decode_share is None:
        return Setup("split, by default", "up", ())
    name = f"split, {cores * (1 - decode_share):.3g}:{cores * decode_share:.3g} cores"
    return Setup(name, "up", (f"--decode-share={decode_share:.4g}",))


def decode_shares(cores: int) -> list[float]:
    """Returns each share that gives decode whole cores, or an evenly spaced selection of them."""
    count = min(cores - 1, MOST_DIVISIONS)
    return [round(cores * (step + 1) / (count + 1)) / cores for step in range(count)]


def verdict(trials: Sequence[Trial]) -> tuple[str, Setup | None]:
    """Returns a conclusion and the recommended setup. A setup's score is its best goodput at any
    request rate."""
    best_colocated, best_split = (
        max((t for t in trials if t.setup.is_split == is_split), key=lambda t: t.goodput)
        for is_split in (False, True)
    )
    if not best_colocated.goodput and not best_split.goodput:
        return "No setup met the targets at any rate. Loosen them, or try lower rates.", None
    figures = (
        f"The best split ({best_split.setup.name.partition(', ')[2]}) met the targets for "
        f"{best_split.goodput:.3g} requests a second, and the best colocated server "
        f"({best_colocated.setup.name.partition(', ')[2]}) for {best_colocated.goodput:.3g}."
    )
    if best_split.goodput > MARGIN * best_colocated.goodput:
        return f"Splitting wins. {figures}", best_split.setup
    if best_split.goodput > best_colocated.goodput:
        return f"Colocated wins, as the simpler of two within 5%. {figures}", best_colocated.setup
    return f"Colocated wins. {figures}", best_colocated.setup
