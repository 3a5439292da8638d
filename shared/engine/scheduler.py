"""Continuous batching: which sequences run next, and how many tokens of each."""

from collections import OrderedDict
from dataclasses import dataclass

from baton.shared.engine.metrics import Metrics
from baton.shared.engine.plan import Pick, StepPlan
from baton.shared.engine.sequence import Sequence
from baton.shared.kv.pool import BlockPool
from baton.shared.ops.batch import Batch
from baton.shared.options import StepLimits
from baton.shared.protocol.sampling import Sampled


@dataclass(frozen=True, slots=True)
class _Share:
    sequence: Sequence
    tokens: int
    picks: slice


class Scheduler:
    """First come, first served. Under memory pressure the youngest gives way and is recomputed.

    Blocks are handed out in `schedule` alone. So a sequence may be removed while a step still
    writes its blocks: nobody else gets them before that step is over.
    """

    def __init__(self, pool: BlockPool, limits: StepLimits, metrics: Metrics) -> None:
        self.pool = pool
        self._limits = limits
        self._metrics = metrics
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # oldest first
        self._paused: set[Sequence] = set()  # have blocks, which their role is filling
        self._shares: list[_Share] = []
        metrics.running.set_function(lambda: len(self._running))
        metrics.waiting.set_function(lambda: len(self._waiting) + len(self._paused))
        metrics.kv_usage.set_function(lambda: pool.usage)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def resume(self, sequence: Sequence, computed: int) -> None:
        """Lets a paused sequence run, with `computed` tokens in its blocks."""
        self._paused.remove(sequence)
        self._running[sequence] = None
        sequence.advance(computed)

    def remove(self, sequence: Sequence) -> None:
        """Idempotent, whatever the sequence's state."""
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        self._paused.discard(sequence)
        sequence.release()

    def schedule(self) -> StepPlan | None:
        if self._grow_running():
            self._admit()
        plan = StepPlan(Batch(self.pool.block_size))
        self._shares = []
        budget = self._limits.tokens
        # Streams go before prompts, so that a long prompt delays a stream by one chunk at most.
        for sequence in sorted(self._running, key=lambda sequence: sequence.pending > 1):
            if budget == 0:
                break
            budget -= self._add_share(plan, sequence, min(sequence.pending, budget))
        return plan if self._shares else None

    def commit(self, sampled: list[Sampled]) -> None:
        """Applies the result of the last plan."""
        for share in self._shares:
            sequence = share.sequence
            if sequence not in self._running:
                continue
            in_prompt = min(share.tokens, sequence.prompt_length - sequence.computed)
            if in_prompt > 0:
                self._metrics.prefill_computed_tokens.inc(in_prompt)
            sequence.advance(sequence.computed + share.tokens)
            if any(sequence.commit(token) for token in sampled[share.picks]):
                self.remove(sequence)

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its tokens. False if that took a preemption."""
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
        budget = limits.tokens - sum(sequence.pending for sequence in self._running)
        prompts = sum(sequence.pending > 1 for sequence in self._running)
        while self._waiting and len(self._running) + len(self._paused) < limits.sequences:
            sequence = next(iter(self._waiting))
            step_is_full = budget <= 0 or prompts >= (limits.prompts or limits.sequences)
            if (step_is_full and not sequence.on_reserved) or not self._reserve(sequence):
                return
            del self._waiting[sequence]
            if sequence.on_reserved and sequence.table:
                self._paused.add(sequence)
                sequence.on_reserved(sequence.table)
                sequence.on_reserved = None  # After a preemption, it computes for itself.
            else:
                self._running[sequence] = None
                budget -= sequence.pending
                prompts += 1

    def _reserve(self, sequence: Sequence) -> bool:
        sequence.table = self.pool.reserve(sequence.hashes, len(sequence.tokens))
        if sequence.table is None:
            return False
        sequence.computed = sequence.table.cached_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if self.pool.prefix_caching:
                self._metrics.prefix_cache_queries.inc(sequence.prompt_length)
                self._metrics.prefix_cache_hits.inc(sequence.computed)
        return True

    def _add_share(self, plan: StepPlan, sequence: Sequence, count: int) -> int:
        assert sequence.table is not None
        start, params = sequence.computed, sequence.params
        outputs = int(count == sequence.pending)
        plan.batch.add(
            sequence.tokens[start : start + count], start, sequence.table.blocks, outputs
        )
        first = len(plan.picks)
        if outputs:
            history = sequence.tokens[:] if params.penalized else []
            position = len(sequence.tokens)
            plan.picks.append(
                Pick(params, sequence.index, position, sequence.prompt_length, history)
            )
        self._shares.append(_Share(sequence, count, slice(first, len(plan.picks))))
        return count
