"""Divides one step's tokens among the running sequences."""

from dataclasses import dataclass

from baton.shared.engine.plan import ScheduledSequence, StepPlan
from baton.shared.engine.sequence import Sequence
from baton.shared.ops.batch import Batch


@dataclass(frozen=True)
class Batcher:
    block_size: int
    tokens: int  # in a step
    spare_slots: int  # A drafter may write into these past a step's tokens, if the pool has them.

    @property
    def prompt_share(self) -> int:
        """The tokens of a step that drafts and dominant requests must leave to prompts."""
        return self.tokens // 4

    def plan(self, sequences: list[Sequence], passes: int) -> tuple[StepPlan, list[Sequence]]:
        """Returns the plan, and the sequences that are in it, in its order. Decodes go before
        prefills, so that a long prompt delays them by one chunk at most."""
        if passes > 1 and 0 < len(sequences) <= self.tokens and all(map(_allows_passes, sequences)):
            return self._plan_passes(sequences, passes), sequences
        plan = StepPlan(Batch(self.block_size))
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        prompt_tokens = 0
        for sequence in sequences:
            if (pending := sequence.pending) == 1:
                decodes.append(sequence)
            else:
                prefills.append(sequence)
                prompt_tokens += pending
        del decodes[self.tokens :]
        for_drafts = max(0, self.tokens - len(decodes) - min(self.prompt_share, prompt_tokens))
        for sequence in decodes:
            plan.add(scheduled := self._schedule_sequence(sequence, 1, for_drafts))
            for_drafts -= len(scheduled.drafts)
        plan.batch.decodes = len(decodes)
        for sequence in prefills:
            if not (budget := self.tokens - len(plan.batch.tokens)):
                break
            if sequence is prefills[0] and sequence.pending > budget:
                budget -= min(budget // 2, prompt_tokens - sequence.pending)  # for overtakers
            plan.add(self._schedule_sequence(sequence, min(sequence.pending, budget), 0))
        return plan, (decodes + prefills)[: len(plan.sequences)]

    def _plan_passes(self, sequences: list[Sequence], passes: int) -> StepPlan:
        """The later passes take their blocks as drafts would. They have no recurrent states."""
        ahead = min(passes, *(each.params.max_tokens - each.generated for each in sequences)) - 1
        for sequence in sequences:
            ahead = self._make_room(sequence, ahead)
        first, *later = (Batch(self.block_size, decodes=len(sequences)) for _ in range(1 + ahead))
        plan = StepPlan(first, later=later)
        for sequence in sequences:
            plan.add(scheduled := self._schedule_sequence(sequence, 1, 0))
            for position, batch in enumerate(later, scheduled.start + 1):
                batch.add([0], position, scheduled.blocks, outputs=1, window=scheduled.window)
        return plan

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """Returns for how many `wanted` tokens past its own a sequence has room. They take only
        blocks that are free, and preempt nobody for more."""
        table, length = sequence.table, len(sequence.tokens)
        assert table is not None
        left = sequence.params.max_tokens - sequence.generated - 1
        wanted = max(0, min(wanted, left, table.most_drafts))
        table.grow(length + min(left, wanted + self.spare_slots))
        return min(wanted, len(table.blocks) * table.block_size - length)

    def _schedule_sequence(
        self, sequence: Sequence, count: int, for_drafts: int
    ) -> ScheduledSequence:
        """Schedules up to `count` tokens and up to `for_drafts` drafts."""
        table, drafts, masks = sequence.table, sequence.drafts, []
        assert table is not None
        if sequence.computed < sequence.step_end:
            count = min(count, sequence.step_end - sequence.computed)
        count = table.fit(sequence.computed, count)
        if drafts or self.spare_slots:
            drafts = drafts[: self._make_room(sequence, min(len(drafts), for_drafts))]
        if sequence.budget:
            drafts = drafts[: sequence.budget.usable(drafts)]
        if sequence.grammar and count == sequence.pending:
            masks = sequence.grammar.masks(drafts)
            drafts = drafts[: max(0, len(masks) - 1)]
        if sequence.budget:
            masks = sequence.budget.masks(masks)
        if scored := sequence.unscored:
            scored = range(scored.start, min(scored.stop, sequence.computed + count))
        copied_block, sequence.copied_block = sequence.copied_block, None
        return ScheduledSequence(
            tokens=sequence.tokens,
            start=sequence.computed,
            count=count,
            drafts=drafts,
            blocks=table.blocks[:],
            block_size=table.block_size,
            params=sequence.params,
            index=sequence.index,
            prompt_length=sequence.prompt_length,
            scored=scored,
            masks=masks,
            copied_block=copied_block,
            segments=table.state_segments(sequence.computed, count, len(drafts)),
            window=table.window_blocks(),
        )


def _allows_passes(sequence: Sequence) -> bool:
    """Whether it needs nothing from the event loop between its next tokens. A first token never
    waits for others."""
    needs = sequence.drafts or sequence.grammar or sequence.budget or sequence.experts
    return sequence.decoding and sequence.generated > 0 and not needs
