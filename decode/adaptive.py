"""The default drafter. It looks the latest tokens up as `NgramDrafter` does, but drafts a token
only if its chance of being accepted exceeds its cost. It measures both as it runs."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from baton.decode.ngram import continuation, longest_match
from baton.shared.engine.plan import StepPlan
from baton.shared.engine.tokens import Tokens

# The lengths of match that are looked for, each with a first guess at how often it is continued.
CHANCES = {2: 0.3, 4: 0.55, 8: 0.8, 16: 0.9, 32: 0.95}
FIRST_COST = 0.5  # A draft token's cost as a share of an ordinary token's, until it is measured.
MARGIN = 0.1  # by which a chance must exceed the cost
REACH = 32_768  # tokens that are searched, which bounds the time that a long context takes
STEP_DRAFTS = 64  # A step's sequences share these, since each draft token needs a row of logits.
PLAIN_EVERY = 32  # After so many steps with drafts, one has none, to measure the others against.


class Estimate:
    """A mean in which older observations fade. The first guess counts as `trust` observations."""

    def __init__(self, guess: float, trust: float) -> None:
        self._guess, self._trust = guess, trust
        self._total = self._count = 0.0

    def add(self, total: float, count: float) -> None:
        self._total, self._count = 0.99 * self._total + total, 0.99 * self._count + count

    @property
    def mean(self) -> float:
        return (self._total + self._guess * self._trust) / (self._count + self._trust)


class _Guess(NamedTuple):
    sequence: Tokens  # Holding it keeps its id from being used again.
    matched: int
    tokens: list[int]


class AdaptiveDrafter:
    """Every guess is compared with what comes next, drafted or not, so the chances stay current for
    free. The cost comes from the time that steps with drafts take beyond those without."""

    depth = 16

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._called_at = clock, 0.0
        self._chances = {length: Estimate(chance, 8) for length, chance in CHANCES.items()}
        self._costs: dict[int, Estimate] = defaultdict(lambda: Estimate(FIRST_COST, 8))
        self._plain_step = 0, 0.0  # the latest step without drafts: its sequences and its seconds
        self._since_plain = 0
        self._guesses: dict[int, _Guess] = {}

    def draft(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor | None
    ) -> list[list[int]]:
        earlier, self._guesses = self._guesses, {}
        cost, drafts = self._costs[len(accepted).bit_length()], list[list[int]]()
        self._time_step(plan, cost, any(id(each.tokens) in earlier for each in plan.sequences))
        self._since_plain = self._since_plain + 1 if any(s.drafts for s in plan.sequences) else 0
        most = 0 if self._since_plain >= PLAIN_EVERY else STEP_DRAFTS // (len(accepted) or 1) or 1
        for scheduled, new in zip(plan.sequences, accepted, strict=True):
            if before := earlier.get(id(scheduled.tokens)):
                self._learn(before, new)
            guess = self._guesses[id(scheduled.tokens)] = self._guess(scheduled.tokens, new)
            drafts.append(
                guess.tokens[: min(most, self._worth_drafting(guess, cost.mean + MARGIN))]
            )
        return drafts

    def _guess(self, sequence: Tokens, new: Sequence[int]) -> _Guess:
        tokens = sequence[max(0, len(sequence) - REACH) :] + array("i", new) if new else array("i")
        matched, end = longest_match(tokens, CHANCES)
        return _Guess(sequence, matched, continuation(tokens, end, self.depth if matched else 0))

    def _chance_after(self, matched: int) -> Estimate:
        return self._chances[min(1 << matched.bit_length() - 1, max(CHANCES))]

    def _learn(self, guess: _Guess, truth: Sequence[int]) -> None:
        for ahead, (guessed, token) in enumerate(zip(guess.tokens, truth, strict=False)):
            self._chance_after(guess.matched + ahead).add(guessed == token, 1)

    def _worth_drafting(self, guess: _Guess, cost: float) -> int:
        chance = 1.0
        for ahead in range(len(guess.tokens)):
            if (chance := chance * self._chance_after(guess.matched + ahead).mean) <= cost:
                return ahead
        return len(guess.tokens)

    def _time_step(self, plan: StepPlan, cost: Estimate, follows_another: bool) -> None:
        began, self._called_at = self._called_at, self._clock()
        count, seconds = len(plan.sequences), self._called_at - began
        if not follows_another or plan.batch.decodes < count:
            return
        if not (drafted := len(plan.batch.tokens) - count):
            self._plain_step = count, seconds
            cost.add(0, 0)  # A cost that has stopped all drafting fades, and is measured again.
        elif self._plain_step[0] == count and self._plain_step[1]:
            extra = count * (seconds / self._plain_step[1] - 1)  # in ordinary tokens
            cost.add(min(max(extra, 0), 2 * drafted), drafted)
