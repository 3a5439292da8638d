"""Continuous batching: which sequences run next, and how many tokens of each."""

from collections import OrderedDict

from baton.shared.engine.metrics import Metrics
from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.engine.sequence import Sequence
from baton.shared.kv.pool import BlockPool
from baton.shared.ops.batch import Batch
from baton.shared.options import StepLimits


class Scheduler:
    """First come, first served. When the pool runs out, the youngest sequence is preempted: it
    gives up its blocks and is recomputed later.

    Only `schedule` hands out blocks. So a sequence may be removed while a step still writes its
    blocks, because nobody else can get them before that step is over.
    """

    def __init__(
        self, pool: BlockPool, limits: StepLimits, metrics: Metrics, spare_slots: int = 0
    ) -> None:
        """A drafter may write into `spare_slots` past a step's tokens, if the pool has them."""
        self.pool = pool
        self._spare_slots = spare_slots
        self._limits = limits
        self._metrics = metrics
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._paused: set[Sequence] = set()  # They have blocks, which a `KVSource` is filling.
        self._scheduled: list[Sequence] = []  # in the order of the last plan

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._paused)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def resume(self, sequence: Sequence) -> None:
        """Ends a sequence's wait for KV. Whatever has not been loaded by now is computed."""
        sequence.awaits_kv = False
        if sequence in self._paused:
            self._paused.remove(sequence)
            self._running[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Frees a sequence's blocks, whatever its state. It may be called more than once."""
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        self._paused.discard(sequence)
        sequence.release()

    def schedule(self) -> StepPlan:
        if self._grow_running():
            self._admit()
        plan, self._scheduled = StepPlan(Batch(self.pool.block_size)), []
        # Decodes go before prefills, so that a long prompt delays them by one chunk at most.
        decodes = [sequence for sequence in self._running if sequence.decoding]
        prefills = [sequence for sequence in self._running if not sequence.decoding]
        for place, sequence in enumerate(decodes + prefills):
            budget = self._limits.tokens - len(plan.batch.tokens)
            if budget == 0:
                break
            for_drafts = max(0, budget - (len(decodes) - place)) if sequence.decoding else 0
            plan.add(self._span(sequence, min(sequence.pending, budget), for_drafts))
            plan.batch.streams += sequence.decoding
            self._scheduled.append(sequence)
        return plan

    def commit(self, plan: StepPlan, results: list[SequenceResult]) -> None:
        for sequence, span, result in zip(self._scheduled, plan.spans, results, strict=True):
            if sequence not in self._running:
                continue
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs
            finished = any(sequence.append(token) for token in result.sampled)
            # Rejected drafts' slots lie past this point, and are simply written again.
            sequence.advance(
                len(sequence.tokens) - 1 if result.sampled else span.start + span.count
            )
            sequence.drafts = result.drafts
            self._count(span, result)
            if finished or not sequence.pending:  # The latter if it was to generate nothing.
                self.remove(sequence)

    def _count(self, span: ScheduledSequence, result: SequenceResult) -> None:
        metrics = self._metrics
        if (in_prompt := min(span.count, span.prompt_length - span.start)) > 0:
            metrics.prefill_computed_tokens.inc(in_prompt)
        if span.drafts:
            metrics.drafts.inc()
            metrics.draft_tokens.inc(len(span.drafts))
            metrics.accepted_tokens.inc(len(result.sampled) - 1)

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its tokens. Returns False if that preempted any."""
        running = len(self._running)
        for sequence in list(self._running):
            while sequence.table and not sequence.table.grow(len(sequence.tokens)):
                self._preempt(next(reversed(self._running)))
        return len(self._running) == running

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self._waiting.move_to_end(sequence, last=False)
        self._metrics.preemptions.inc()

    def _admit(self) -> None:
        """A prompt is admitted only when the step has room for it, and only with all its blocks."""
        limits = self._limits
        budget = limits.tokens - sum(
            sequence.pending + len(sequence.drafts) for sequence in self._running
        )
        prompts = sum(not sequence.decoding for sequence in self._running)
        while self._waiting and len(self._running) + len(self._paused) < limits.sequences:
            sequence = next(iter(self._waiting))
            step_is_full = budget <= 0 or prompts >= (limits.prompts or limits.sequences)
            if (step_is_full and not sequence.awaits_kv) or not self._reserve(sequence):
                return
            del self._waiting[sequence]
            sequence.owner.admitted(sequence)
            if sequence.awaits_kv:
                self._paused.add(sequence)
            else:
                self._running[sequence] = None
                budget -= sequence.pending
                prompts += 1

    def _reserve(self, sequence: Sequence) -> bool:
        # Paused sequences may wait long and cannot be preempted, so they must leave the running
        # ones some room to grow.
        crowding = sequence.awaits_kv and (self._running or self._paused)
        spare = self.pool.num_blocks // 10 if crowding else 0
        reusable = sequence.unscored.start if sequence.unscored else None
        sequence.table = self.pool.reserve(sequence.hashes, len(sequence.tokens), spare, reusable)
        if sequence.table is None:
            return False
        sequence.computed = sequence.table.cached_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if self.pool.prefix_caching:
                self._metrics.prefix_cache_queries.inc(sequence.prompt_length)
                self._metrics.prefix_cache_hits.inc(sequence.computed)
        return True

    def _span(self, sequence: Sequence, count: int, for_drafts: int) -> ScheduledSequence:
        """Schedules `count` tokens and up to `for_drafts` drafts. Drafts take only blocks that
        are free, so they never cause a preemption."""
        table, length = sequence.table, len(sequence.tokens)
        assert table is not None
        room = sequence.params.max_tokens - sequence.generated - 1
        drafts = sequence.drafts[: min(for_drafts, room)]
        table.grow(length + min(room, len(drafts) + self._spare_slots))
        drafts, masks = drafts[: len(table.blocks) * table.block_size - length], []
        if sequence.grammar and count == sequence.pending:
            masks = sequence.grammar.masks(drafts)
            drafts = drafts[: max(0, len(masks) - 1)]
        unscored = sequence.unscored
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
            scored=range(unscored.start, min(unscored.stop, sequence.computed + count)),
            masks=masks,
        )
