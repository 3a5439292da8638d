"""Summarises repeated measurements for a table."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], digits: int) -> str:
    """Formats the median and the range, as in `1.5 (1.3 to 2.0)`."""
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Divides the figures round by round, because a shared machine's speed drifts. If one side ran
    fewer rounds, the other side's extra rounds are left out."""
    return [own / other for own, other in zip(ours, theirs, strict=False)]
