"""The default drafter. It looks the latest tokens up as `NgramDrafter` does, but drafts a token
only if its chance of being accepted exceeds its cost. It measures both as it runs."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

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


class _Guesser:
    """Guesses one sequence's next tokens. Each guess is compared with what comes next, drafted or
    not, so the chances stay current for free. Sequences do not share their chances, because those
    of an edit would make prose draft at a loss."""

    def __init__(self, sequence: Tokens) -> None:
        self._sequence = sequence  # Holding it keeps its id from being used again.
        self._chances = {length: Estimate(chance, 8) for length, chance in CHANCES.items()}
        self._matched, self._guess = 0, list[int]()

    def advance(self, new: Sequence[int], depth: int) -> None:
        """Learns from the `new` tokens, which the sequence does not have yet, and guesses again."""
        for ahead, (guessed, token) in enumerate(zip(self._guess, new, strict=False)):
            self._chance(ahead).add(guessed == token, 1)
            if guessed != token:
                break
        start = max(0, len(self._sequence) - REACH)
        tokens = self._sequence[start:] + array("i", new) if new else array("i")
        self._matched, end = longest_match(tokens, CHANCES)
        self._guess = continuation(tokens, end, depth if self._matched else 0)

    def likelier_than(self, least: float) -> list[int]:
        """Returns the longest start of the guess whose chance of being right exceeds `least`."""
        chance = 1.0
        for ahead in range(len(self._guess)):
            if (chance := chance * self._chance(ahead).mean) <= least:
                return self._guess[:ahead]
        return self._guess

    def _chance(self, ahead: int) -> Estimate:
        """That of the guess's token number `ahead`, if those before it are right."""
        return self._chances[min(1 << (self._matched + ahead).bit_length() - 1, max(CHANCES))]


class AdaptiveDrafter:
    """A draft token's cost comes from the time that steps with drafts take beyond those without."""

    depth = 16

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._called_at = clock, 0.0
        self._costs: dict[int, Estimate] = defaultdict(lambda: Estimate(FIRST_COST, 8))
        # The latest step without drafts: its sequences, and a pass's seconds.
        self._plain_step = 0, 0.0
        self._since_plain = 0
        self._guessers: dict[int, _Guesser] = {}

    def draft(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor | None
    ) -> list[list[int]]:
        earlier, self._guessers = self._guessers, {}
        cost, drafts = self._costs[len(accepted).bit_length()], list[list[int]]()
        follows_another = any(id(each.tokens) in earlier for each in plan.sequences)
        self._time_step(plan, accepted, cost, follows_another)
        self._since_plain = self._since_plain + 1 if any(s.drafts for s in plan.sequences) else 0
        most = 0 if self._since_plain >= PLAIN_EVERY else STEP_DRAFTS // (len(accepted) or 1) or 1
        for scheduled, new in zip(plan.sequences, accepted, strict=True):
            guesser = earlier.get(id(scheduled.tokens)) or _Guesser(scheduled.tokens)
            self._guessers[id(scheduled.tokens)] = guesser
            guesser.advance(new, self.depth)
            drafts.append(guesser.likelier_than(cost.mean + MARGIN)[:most])
        return drafts

    def _time_step(
        self,
        plan: StepPlan,
        accepted: Sequence[Sequence[int]],
        cost: Estimate,
        follows_another: bool,
    ) -> None:
        began, self._called_at = self._called_at, self._clock()
        count, seconds = len(plan.sequences), self._called_at - began
        if not follows_another or plan.batch.decodes < count:
            return
        if not (drafted := len(plan.batch.tokens) - count):
            self._plain_step = count, seconds / (len(accepted[0]) or 1)
            cost.add(0, 0)  # A cost that has stopped all drafting fades, and is measured again.
        elif self._plain_step[0] == count and self._plain_step[1]:
            extra = count * (seconds / self._plain_step[1] - 1)  # in ordinary tokens
            cost.add(min(max(extra, 0), 2 * drafted), drafted)
