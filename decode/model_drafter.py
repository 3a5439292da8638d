"""What the drafters that run a draft model have in common: the MTP layer's and the assistant's."""

from collections.abc import Sequence

from torch import Tensor

from baton.shared.engine.plan import StepPlan
from baton.shared.engine.sampler import draw
from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import Backend, Program


class ModelDrafter:
    """`layers` computes the draft model's hidden states, and `head` turns them into logits."""

    def __init__(self, depth: int, backend: Backend, layers: Program, head: Program) -> None:
        self.depth = depth
        self._backend = backend
        self._layers = layers
        self._head = head

    def _extend(
        self,
        drafts: list[list[int]],
        active: Sequence[int],
        states: Tensor,
        plan: StepPlan,
        known: Sequence[int],
    ) -> None:
        """Adds a token to the draft of each `active` sequence, from its row of `states`. Sequence
        i has `known[i]` tokens before its draft. Each token is sampled with the random number that
        the main model will use at its position, so a similar distribution gives the same token."""
        draws = [
            draw(plan.sequences[i].params, plan.sequences[i].index, known[i] + len(drafts[i]))
            for i in active
        ]
        tokens = self._backend.sample(self._head(Batch.of_states(states)), draws)
        for i, token in zip(active, tokens, strict=True):
            drafts[i].append(token)
