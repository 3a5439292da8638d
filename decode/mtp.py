"""Drafts tokens with a checkpoint's own multi-token prediction (MTP) layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.decode.model_drafter import ModelDrafter
from baton.shared.engine.plan import ScheduledSequence, StepPlan
from baton.shared.ops.batch import Batch


class MtpDrafter(ModelDrafter):
    """The layer's row i takes the main model's hidden state i and token i + 1, and drafts token
    i + 2. It has caches of its own in the same blocks, so it runs on prompts too."""

    def draft(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor | None
    ) -> list[list[int]]:
        assert hidden is not None
        drafts: list[list[int]] = [[] for _ in plan.sequences]
        known = [
            len(scheduled.tokens) + len(new)
            for scheduled, new in zip(plan.sequences, accepted, strict=True)
        ]
        wanted = [
            self._room(scheduled, length) if new else 0
            for scheduled, new, length in zip(plan.sequences, accepted, known, strict=True)
        ]
        batch = self._verified_rows(plan, accepted, hidden, wanted)
        for count in range(self.depth):  # No early end: another replica may still be drafting.
            states = self._layers(batch)  # of the active sequences
            active = [i for i, limit in enumerate(wanted) if limit > count]
            if active:
                self._extend(drafts, active, states, plan, known)
            going_on = [(row, i) for row, i in enumerate(active) if wanted[i] > count + 1]
            carried = states[[row for row, _ in going_on]] if going_on else hidden[:0]
            batch = batch.like(decodes=len(going_on), hidden=carried)
            for _, i in going_on:
                _add(batch, plan.sequences[i], drafts[i][-1:], known[i] + count - 1, outputs=1)
        return drafts

    def _room(self, scheduled: ScheduledSequence, known: int) -> int:
        """How many tokens may be drafted. Each after the first needs a slot in the cache."""
        slots = len(scheduled.blocks) * scheduled.block_size
        return min(self.depth, scheduled.max_length - known - 1, slots - known + 2)

    def _verified_rows(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor, wanted: list[int]
    ) -> Batch:
        """The layer's batch for the step's rows, without those of rejected drafts. It overwrites
        what earlier drafting left in the layer's cache."""
        batch, kept = plan.batch.like(decodes=0), [hidden[:0]]
        for number, (scheduled, new) in enumerate(zip(plan.sequences, accepted, strict=True)):
            following = [
                *scheduled.tokens[scheduled.start + 1 : scheduled.start + 1 + scheduled.count],
                *new,
            ]
            if not following:  # It is the last token of a prompt that generates nothing.
                continue
            batch.decodes += number < plan.batch.decodes
            _add(batch, scheduled, following, scheduled.start, outputs=int(wanted[number] > 0))
            kept.append(hidden[plan.batch.rows_of(number)][: len(following)])
        batch.hidden = torch.cat(kept)
        return batch


def _add(
    batch: Batch, scheduled: ScheduledSequence, tokens: list[int], start: int, outputs: int
) -> None:
    batch.add(tokens, start, scheduled.blocks, outputs, window=scheduled.window)
