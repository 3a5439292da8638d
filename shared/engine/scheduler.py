"""Continuous batching: which sequences have blocks and run, and which wait."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from baton.shared.engine.batching import Batcher
from baton.shared.engine.metrics import Metrics
from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.engine.request import Request
from baton.shared.engine.sequence import Sequence
from baton.shared.engine.tokens import SharedPrompt
from baton.shared.engine.waiting import WaitingQueue
from baton.shared.kv.pool import BlockPool, SharedPrefix
from baton.shared.options import StepLimits
from baton.shared.text.grammar_matcher import prepare_masks

K = TypeVar("K", bound=Hashable)

# A prompt may run beside an earlier one that has this many times its work left, and this many
# steps' work at least.
OVERTAKING_RATIO = 8
# Past its second prompt, a request loads at most this many steps' worth of tokens at a time.
LOADING_STEPS = 8
# Admitting a block is work on the event loop, so a step admits no more after this many.
ADMITTED_BLOCKS = 1 << 14


class Scheduler:
    """Requests are served by priority and in order. One with several prompts takes turns. A
    request that has much more than its share of the running sequences is served last, and makes
    way for others. When the pool runs out, a young sequence is preempted: it gives up its blocks
    and is recomputed later.

    Only `schedule` hands out blocks. So a sequence may be removed while a step still writes its
    blocks, because nobody else can get them before that step is over.
    """

    def __init__(
        self,
        pool: BlockPool,
        limits: StepLimits,
        metrics: Metrics,
        spare_slots: int = 0,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """`spare_slots` is for the `Batcher`. `wake` makes an idle engine schedule again."""
        self.pool = pool
        # It is called when a sequence cannot be admitted although nothing runs. It returns whether
        # it has freed blocks or removed a sequence.
        self.on_stall: Callable[[Scheduler], bool] = lambda scheduler: False
        self._batcher = Batcher(pool.block_size, limits.tokens, spare_slots)
        self._limits = limits
        self._metrics = metrics
        self._wake = wake
        self._waiting = WaitingQueue()
        self._was_refused = False  # whether the pool refused the latest reservation
        self._running: dict[Sequence, None] = {}  # oldest first
        self._paused: set[Sequence] = set()  # They have blocks, which a `KVSource` is filling.
        self._scheduled: list[Sequence] = []  # in the order of the last plan
        self._active: Counter[Request] = Counter()  # each one's running and paused sequences
        self._samples: Counter[SharedPrompt] = Counter()  # each one's sequences, in any state
        # The KV cache of all but the last token of each prompt that has several samples here.
        self._prefixes: dict[SharedPrompt, SharedPrefix] = {}

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._paused)

    @property
    def lacks_blocks(self) -> bool:
        return self._was_refused and bool(self._waiting)

    @property
    def borrows(self) -> bool:
        """Whether another worker may be holding blocks for a request that waits here."""
        return any(head.request.borrows for head in self._waiting.heads())

    def has_queued(self, request: Request) -> bool:
        return any(head.request is request for head in self._waiting.heads())

    def cached_tokens(self, sequence: Sequence) -> int:
        """Returns how many of a new sequence's tokens need not be computed here."""
        if prefix := self._prefixes.get(sequence.prompt):
            return prefix.tokens
        return self.pool.cached_tokens(sequence.hashes, len(sequence.tokens))

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        self._samples[sequence.prompt] += 1

    def resume(self, sequence: Sequence) -> None:
        """Ends a sequence's wait for KV. Whatever has not been loaded by now is computed."""
        sequence.awaits_kv = False
        if sequence in self._paused:
            self._paused.remove(sequence)
            self._running[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Frees a sequence's blocks, whatever its state. It may be called more than once."""
        if sequence.table:
            self._deactivate(sequence)
        elif sequence in self._waiting:
            self._waiting.discard(sequence)
        else:
            return
        if not _count_down(self._samples, sequence.prompt):
            self._drop_prefix(sequence.prompt)

    def schedule(self, passes: int = 1) -> StepPlan:
        """If its sequences only decode, the step may make up to `passes` forward passes."""
        if self._grow_running() or not self._running:
            while not self._admit() and not self._running and self._unblock():
                pass
        ready = list(self._running)
        if wanted := {each.grammar: each.drafts for each in ready if each.grammar}:
            late = prepare_masks(wanted, self._wake)  # These sit the step out.
            ready = [each for each in ready if each.grammar not in late]
        plan, self._scheduled = self._batcher.plan(ready, passes)
        return plan

    def commit(self, plan: StepPlan, results: list[SequenceResult]) -> None:
        for sequence, scheduled, result in zip(
            self._scheduled, plan.sequences, results, strict=True
        ):
            if sequence not in self._running:
                continue
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs
            if sequence.experts:
                kept = scheduled.count + max(0, len(result.sampled) - 1)  # with accepted drafts
                sequence.experts.add(scheduled.start, kept, result.experts)
            finished = any(sequence.append(token) for token in result.sampled)
            # What rejected drafts have left lies past this point.
            sequence.advance(
                len(sequence.tokens) - 1 if result.sampled else scheduled.start + scheduled.count
            )
            sequence.drafts = result.drafts
            self._count(scheduled, result)
            if self._samples[sequence.prompt] > 1 and sequence.prompt not in self._prefixes:
                self._share_prefix(sequence)
            if finished or not sequence.pending:  # A prompt for a lease generates nothing.
                self.remove(sequence)

    def _count(self, scheduled: ScheduledSequence, result: SequenceResult) -> None:
        metrics = self._metrics
        if (in_prompt := min(scheduled.count, scheduled.prompt_length - scheduled.start)) > 0:
            metrics.prefill_computed_tokens.inc(in_prompt)
        if scheduled.drafts:
            metrics.drafts.inc()
            metrics.draft_tokens.inc(len(scheduled.drafts))
            metrics.accepted_tokens.inc(len(result.sampled) - 1)

    def _share_prefix(self, sequence: Sequence) -> None:
        table, tokens = sequence.table, sequence.prompt_length - 1
        if table and table.shares_prompt and sequence.computed >= tokens > 0:
            self._prefixes[sequence.prompt] = SharedPrefix(table, tokens)

    def _drop_prefix(self, prompt: SharedPrompt) -> None:
        if prefix := self._prefixes.pop(prompt, None):
            prefix.release()

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its tokens. Returns False if that preempted any."""
        roomy = True
        for sequence in list(self._running):
            if sequence.request.lagging and sequence.table:
                self._preempt(sequence)
                self._drop_prefix(sequence.prompt)
            while sequence.table and not sequence.table.grow(len(sequence.tokens)):
                self._preempt((self._surplus(keep=1) or sorted(self._running, key=_priority))[-1])
                roomy = False
        return roomy

    def _preempt(self, sequence: Sequence) -> None:
        self._deactivate(sequence)
        self._waiting.add(sequence, front=True)
        self._metrics.preemptions.inc()

    def _deactivate(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)
        self._paused.discard(sequence)
        _count_down(self._active, sequence.request)
        sequence.release()

    def _dominates(self, request: Request) -> bool:
        """A request dominates with over half of the running sequences, or an eighth of the most
        that may run."""
        return self._active[request] > max(1, min(self.running // 2, self._limits.sequences // 8))

    def _surplus(self, keep: int) -> list[Sequence]:
        """If the largest request dominates, returns its running sequences but the `keep` oldest."""
        largest = max(self._active, key=self._active.__getitem__, default=None)
        if largest is None or not self._dominates(largest):
            return []
        return [sequence for sequence in self._running if sequence.request is largest][keep:]

    def _admit(self, next_in_turn: Callable[[], Sequence | None] | None = None) -> bool:
        """Admits sequences while the step has room for them, each with all its blocks. Returns
        False if one is left waiting for room."""
        if not self._waiting:
            return True
        budget = self._limits.tokens - sum(each.pending for each in self._running)
        drafts = sum(len(each.drafts) for each in self._running)
        budget -= min(drafts, max(0, budget - max(1, self._batcher.prompt_share)))
        prompts = [sequence for sequence in self._running if not sequence.decoding]
        blocks = 0
        while sequence := (next_in_turn or self._next_in_turn)():
            if blocks > ADMITTED_BLOCKS:
                self._wake()
                return True
            if not sequence.awaits_kv and self._waits_for(prompts, sequence, budget):
                sequence = self._overtaker(prompts)
            if not sequence:
                return False
            crowded = budget <= 0 and not prompts and not sequence.awaits_kv
            if crowded or not self._reserve(sequence):
                if not self._displace_for(sequence, self._batcher.prompt_share if crowded else 1):
                    return False
                prompts = [each for each in prompts if each.table]
            blocks += self._activate(sequence)
            if not sequence.awaits_kv:
                budget -= sequence.pending
                if not sequence.decoding or not sequence.forked:
                    prompts.append(sequence)
        return True

    def _next_in_turn(self) -> Sequence | None:
        dominant = []
        for head in self._waiting.heads():
            if head.request.lagging or (head.awaits_kv and self._loads_enough(head.request)):
                continue
            if not self._dominates(head.request):
                return head
            dominant.append(head)
        return min(dominant, key=lambda head: self._active[head.request], default=None)

    def _next_with_prefix(self) -> Sequence | None:
        heads = (head for head in self._waiting.heads() if not head.request.lagging)
        return next((head for head in heads if head.prompt in self._prefixes), None)

    def _loads_enough(self, request: Request) -> bool:
        """Returns whether a request has its share of paused sequences. These cannot make way for
        others, here or in their source's queue."""
        limits = self._limits
        lengths = [each.prompt_length for each in self._paused if each.request is request]
        return len(lengths) >= max(1, limits.sequences // 2) or (
            len(lengths) >= 2 and sum(lengths) >= LOADING_STEPS * limits.tokens
        )

    def _waits_for(self, prompts: list[Sequence], sequence: Sequence, budget: int) -> bool:
        """Returns whether the `prompts` that are being computed must go first."""
        if len(prompts) >= (self._limits.prompts or self._limits.sequences):
            return True
        unshared = sequence.prompt not in self._prefixes and sequence.prompt_length > 1
        if unshared and any(other.prompt is sequence.prompt for other in prompts):
            return True  # That sample will share its work.
        return budget <= 0 and bool(prompts)

    def _overtaker(self, prompts: list[Sequence]) -> Sequence | None:
        """If one long prompt has the steps to itself, returns a far shorter one to share them."""
        if len(prompts) > 1 or self._limits.prompts == 1:
            return None
        if (longest := prompts[0].pending // OVERTAKING_RATIO) < self._limits.tokens:
            return None
        heads = (head for head in self._waiting.heads() if len(head.tokens) <= longest)
        return next((head for head in heads if not (head.awaits_kv or head.request.lagging)), None)

    def _displace_for(self, sequence: Sequence, at_least: int) -> bool:
        """Preempts `at_least` so many sequences of a dominant request, and more until this one has
        its blocks, if they can free enough. Returns whether it has them."""
        if self._dominates(sequence.request):
            return False
        surplus = self._surplus(keep=self._active[sequence.request] + 1)
        if not surplus:
            return False
        pool = self.pool
        needed = pool.blocks_for(len(sequence.tokens) - self.cached_tokens(sequence))
        # The blocks of a sample that computed its own prompt stay, if other samples share them.
        freed = sum(
            pool.blocks_for(each.generated) if each.prompt in self._prefixes else each.own_blocks
            for each in surplus
        )
        if needed + self._spare_for(sequence) > pool.available + freed:
            return False
        for count, victim in enumerate(reversed(surplus), 1):
            self._preempt(victim)
            if count >= min(at_least, len(surplus)) and self._reserve(sequence):
                return True
        return False

    def _unblock(self) -> bool:
        """Gets the queue moving when nothing runs, so that no sequence's end will free blocks.
        Returns whether it is worth trying to admit again."""
        self._admit(self._next_with_prefix)
        if self._running:
            return False
        if self._prefixes:
            self._drop_prefix(next(reversed(self._prefixes)))
            return True
        return self.on_stall(self)

    def _spare_for(self, sequence: Sequence) -> int:
        """Returns the blocks that must stay free. Paused sequences may wait long and cannot be
        preempted, so they must leave the running ones some room to grow."""
        return self.pool.num_blocks // 10 if sequence.awaits_kv and self._active else 0

    def _reserve(self, sequence: Sequence) -> bool:
        if len(self._running) + len(self._paused) >= self._limits.sequences:
            return False
        prefix = self._prefixes.get(sequence.prompt)
        table = self.pool.reserve(
            sequence.hashes,
            len(sequence.tokens),
            self._spare_for(sequence),
            sequence.reusable,
            prefix,
            sequence.prompt_length,
        )
        self._was_refused = table is None
        if table is not None:
            sequence.attach(table, prefix)
        return table is not None

    def _activate(self, sequence: Sequence) -> int:
        """Takes a sequence that has its blocks out of the queue. Returns how many are its own."""
        request = sequence.request
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if self.pool.prefix_caching:
                self._metrics.prefix_cache_queries.inc(sequence.prompt_length)
                self._metrics.prefix_cache_hits.inc(sequence.computed)
        self._waiting.discard(sequence)
        if not (sequence.forked and request in self._active):  # Samples go in together.
            self._waiting.end_turn(request)
        self._active[request] += 1
        if sequence.awaits_kv:
            self._paused.add(sequence)
        else:
            self._running[sequence] = None
        sequence.owner.admitted(sequence)
        return sequence.own_blocks


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


def _count_down(counts: Counter[K], key: K) -> int:
    """Returns the count that is left. A key goes when it reaches 0."""
    counts[key] -= 1
    return counts[key] or counts.pop(key)
