"""One sample of one prompt, as the scheduler sees it."""

from typing import Protocol

from baton.shared.kv.pool import BlockHashes, BlockTable
from baton.shared.protocol.sampling import Sampled, Sampling, TokenLogprobs
from baton.shared.text.grammar_matcher import GrammarMatcher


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
        prompt: list[int],
        params: Sampling,
        owner: Owner,
        index: int = 0,
        salt: str = "",
        grammar: GrammarMatcher | None = None,
    ) -> None:
        """The owner advances `grammar`. The scheduler only asks it for masks."""
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.params = params
        self.owner = owner
        self.index = index  # among its prompt's samples
        self.grammar = grammar
        self.hashes = BlockHashes(self.tokens, salt)
        self.replica = 0
        self.table: BlockTable | None = None
        self.computed = 0
        self.drafts: list[int] = []  # guesses at what follows `tokens`
        self.cached_tokens: int | None = None  # its prefix-cache hits when it was first admitted
        # The logprobs of the prompt's tokens from the second on, if this sample collects them.
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        # If this is set, the sequence pauses once it has its blocks, until `Engine.resume`.
        self.awaits_kv = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """How many of its tokens have yet to be computed."""
        return len(self.tokens) - self.computed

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

    def append(self, sampled: Sampled) -> bool:
        """Returns whether the token ends the answer."""
        self.tokens.append(sampled.token)
        return self.owner.sampled(self, sampled)

    def advance(self, computed: int) -> None:
        assert self.table is not None
        self.computed = computed
        self.table.publish(self.hashes, computed)
        self.owner.advanced(self)

    def release(self) -> None:
        if self.table is not None:
            self.table.release()
        self.table, self.computed, self.drafts = None, 0, []
