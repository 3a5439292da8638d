"""Decides how many tokens a sequence may generate in one step.

A forward pass leaves the processor's caches cold, so the bookkeeping between two steps takes about
half a millisecond. Where passes are quick, a step therefore makes several in a row.
"""

from collections.abc import Sequence

from baton.shared.engine.executor import Executor
from baton.shared.engine.plan import SequenceResult, StepPlan

# No token waits longer than this for the passes after it, unless they have become slower.
STEP_SECONDS = 0.032
# The drafter looks only between steps, and one draft is often followed by another. So after a
# draft, the steps grow by one pass for each so many tokens.
TOKENS_A_PASS = 4


def allows_passes(executor: Executor) -> bool:
    """Other ranks get only a step's first pass, and a model that drafts needs every pass's hidden
    states. A recurrent state would have to be copied for each pass, which costs more than a step.
    """
    decoder = executor.driver.model.decoder
    return not (executor.followers or decoder.mtp or decoder.assistant or decoder.state)


class MultiStep:
    """`passes` is the number for the next step, which follows from the latest step's time."""

    def __init__(self, most: int) -> None:
        self.passes = 1
        self._most = most
        self._since_draft = most * TOKENS_A_PASS

    def note(self, plan: StepPlan, results: Sequence[SequenceResult], seconds: float) -> None:
        passes = 1
        if results and not plan.sequences[0].drafts:  # Accepted drafts are no passes.
            passes = len(results[0].sampled) or 1
        drafted = any(each.drafts for each in results)
        self._since_draft = 0 if drafted else self._since_draft + passes
        in_time = int(STEP_SECONDS * passes / seconds)
        self.passes = max(1, min(self._most, in_time, self._since_draft // TOKENS_A_PASS))
