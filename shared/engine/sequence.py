"""One sample of one prompt, as the scheduler sees it."""

import sys
from typing import Protocol

from baton.shared.engine.request import Request
from baton.shared.engine.routed_experts import ExpertLog
from baton.shared.engine.tokens import Tokens
from baton.shared.kv.pool import BlockHashes, BlockTable, SharedPrefix
from baton.shared.protocol.sampling import Sampled, Sampling, TokenLogprobs
from baton.shared.text.grammar_matcher import GrammarMatcher
from baton.shared.text.thinking_budget import ThinkingBudget


class Owner(Protocol):
    """Whoever submitted a sequence, and hears from the engine what happens to it."""

    def admitted(self, sequence: "Sequence") -> None:
        """The sequence has been given its blocks. After a preemption this happens again."""

    def advanced(self, sequence: "Sequence") -> None:
        """More of the sequence's KV cache has been computed or loaded."""

    def sampled(self, sequence: "Sequence", sampled: Sampled) -> bool:
        """A token has joined the sequence. Returns whether it ends the answer."""


class Sequence:
    """`computed` counts the tokens whose KV cache is in `table`. That one number covers chunked
    prefill, prefix-cache hits, a hand-off and preemption. The text's state is kept elsewhere, in
    an `OutputProcessor`."""

    def __init__(
        self,
        tokens: Tokens,
        hashes: BlockHashes,
        params: Sampling,
        owner: Owner,
        request: Request,
        index: int,
        choice: int,
    ) -> None:
        self.tokens = tokens
        self.prompt = tokens.prompt
        self.prompt_length = len(tokens.prompt)
        self.hashes = hashes
        self.params = params
        self.owner = owner
        self.request = request
        self.index = index  # among its prompt's samples
        self.choice = choice  # among its request's
        # The owner sets this on admission, and advances it. The scheduler only asks it for masks.
        self.grammar: GrammarMatcher | None = None
        self.budget: ThinkingBudget | None = None  # The owner also sets and advances this.
        self.replica = 0
        self.table: BlockTable | None = None
        self.computed = 0
        self.forked = False  # whether `table` begins with the blocks of another sample
        self.copied_block: int | None = None  # for its next `ScheduledSequence`
        self.drafts: list[int] = []  # guesses at what follows `tokens`
        self.cached_tokens: int | None = None  # its prefix-cache hits when it was first admitted
        # The logprobs of the prompt's tokens from the second on, if this sample collects them.
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.experts: ExpertLog | None = None  # if the request wants them
        # If this is set, the sequence pauses once it has its blocks, until `Engine.resume`.
        self.awaits_kv = False
        # How many tokens its source has. If the prefix cache has as many, it does not pause.
        self.offered = sys.maxsize
        self.step_end = 0  # A step ends at this position, so that the state there can be saved.

    @property
    def generated(self) -> int:
        return len(self.tokens.answer)

    @property
    def pending(self) -> int:
        """How many of its tokens have yet to be computed."""
        return self.prompt_length + len(self.tokens.answer) - self.computed

    @property
    def decoding(self) -> bool:
        return self.pending == 1

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's logprobs. They must be
        computed even if the prefix cache has them."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    @property
    def reusable(self) -> int | None:
        """How many of its tokens may come from the prefix cache, if not all."""
        limits = [self.unscored.start] if self.unscored else []
        if self.experts:
            limits.append(min(self.experts.end, len(self.tokens) - 1))
        return min(limits, default=None)

    @property
    def own_blocks(self) -> int:
        return self.table.own_blocks if self.table else 0

    def attach(self, table: BlockTable, prefix: SharedPrefix | None) -> None:
        """Takes blocks that were reserved with `prefix`. A block that the prefix fills only in part
        cannot be shared, so the sequence's first step copies that part."""
        self.table, self.computed, self.forked = table, table.cached_tokens, prefix is not None
        if prefix and prefix.tokens > self.computed:
            self.computed, self.copied_block = prefix.tokens, prefix.blocks[-1]
        self.awaits_kv &= self.computed < self.offered

    def append(self, sampled: Sampled) -> bool:
        """Returns whether the token ends the answer."""
        self.tokens.answer.append(sampled.token)
        return self.owner.sampled(self, sampled)

    def advance(self, computed: int) -> None:
        assert self.table is not None
        self.computed = computed
        self.table.publish(self.hashes, computed)
        self.owner.advanced(self)

    def release(self) -> None:
        if self.table is not None:
            self.table.release()
        self.table, self.computed, self.drafts, self.copied_block = None, 0, [], None
