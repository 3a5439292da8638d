"""Drafts by prompt lookup: it proposes what followed the latest tokens when they last occurred."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.shared.engine.plan import StepPlan


@dataclass(frozen=True)
class NgramDrafter:
    """Drafts up to `depth` tokens from a match of `shortest` to `longest` tokens.

    On an MoE model each draft token reads more experts, so a wrong draft is not free. A match
    shorter than `longest` therefore drafts only half its own length.
    """

    depth: int
    shortest: int
    longest: int

    def draft(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor | None
    ) -> list[list[int]]:
        return [
            self.lookup(scheduled.tokens[:] + array("i", tokens)) if tokens else []
            for scheduled, tokens in zip(plan.sequences, accepted, strict=True)
        ]

    def lookup(self, tokens: Sequence[int]) -> list[int]:
        """Returns a draft from the longest suffix of `tokens` that has occurred before."""
        matched, end = longest_match(tokens, range(self.shortest, self.longest + 1))
        count = self.depth if matched == self.longest else min(self.depth, (matched + 1) // 2)
        return continuation(tokens, end, count)


def longest_match(tokens: Sequence[int], lengths: Iterable[int]) -> tuple[int, int]:
    """Returns the greatest of the ascending `lengths` for which the last tokens have occurred
    before, and where that occurrence ends. Both are 0 if there is none."""
    data, matched, end = array("i", tokens).tobytes(), 0, 0
    for length in lengths:
        if length >= len(tokens) or (found := _last_occurrence(data, length)) is None:
            break
        matched, end = length, found + length
    return matched, end


def continuation(tokens: Sequence[int], start: int, count: int) -> list[int]:
    """Returns `count` tokens from `start` on. Near the end there are few, so those repeat."""
    following = tokens[start : start + count]
    return [following[i % len(following)] for i in range(count)]


def _last_occurrence(data: bytes, length: int) -> int | None:
    """Returns where the last `length` tokens occurred before. `data` has four bytes a token."""
    needle, end = data[-4 * length :], len(data) - 4
    while (at := data.rfind(needle, 0, end)) % 4 and at >= 0:
        end = at + len(needle) - 1
    return at // 4 if at >= 0 else None
