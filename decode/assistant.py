"""Drafts tokens with Gemma 4's assistant."""

from collections.abc import Sequence

from torch import Tensor

from baton.decode.model_drafter import ModelDrafter
from baton.shared.engine.plan import StepPlan


class AssistantDrafter(ModelDrafter):
    """The assistant has no cache of its own. So it skips prompts, and makes all of a draft's tokens
    from the last position whose keys the main model has stored."""

    def draft(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor | None
    ) -> list[list[int]]:
        assert hidden is not None
        sequences, width = plan.sequences, hidden.shape[1]
        drafts: list[list[int]] = [[] for _ in sequences]
        known = [len(each.tokens) + len(new) for each, new in zip(sequences, accepted, strict=True)]
        # The row of `hidden` from which each drafting sequence's latest token came.
        rows = {
            i: plan.batch.rows_of(i).start + known[i] - 2 - sequences[i].start
            for i, new in enumerate(accepted)
            if new
        }
        for count in range(self.depth):
            if not (active := [i for i in rows if known[i] + count + 1 < sequences[i].max_length]):
                break
            batch = plan.batch.like(len(active), hidden[[rows[i] for i in active]])
            for i in active:
                latest, each = (drafts[i] or accepted[i])[-1:], sequences[i]
                batch.add(latest, known[i] - 2, each.blocks, outputs=1, window=each.window)
            states = self._layers(batch)
            hidden, rows = states[:, :width], {i: row for row, i in enumerate(active)}
            self._extend(drafts, active, states[:, width:].contiguous(), plan, known)
        return drafts
