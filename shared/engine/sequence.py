"""One sample of one request."""

from collections.abc import Callable
from collections.abc import Sequence as Items

from baton.shared.kv.pool import BlockHashes, BlockTable
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.sampling import Output, PromptLogprob, Sampled, Sampling
from baton.shared.text.detokenizer import Detokenizer
from baton.shared.text.guide import Guide
from baton.shared.text.stops import StopMatcher
from baton.shared.text.tokenizer import Tokenizer


class Sequence:
    """`computed` counts the tokens whose KV is in `table`. That one number covers chunked prefill,
    cache hits, a hand-off and preemption."""

    def __init__(
        self,
        prompt: Items[int],
        params: Sampling,
        tokenizer: Tokenizer,
        deliver: Callable[[Output | ApiError], None],
        index: int = 0,
        salt: str = "",
        guide: Guide | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.params = params
        self.index = index
        self.guide = guide
        self.hashes = BlockHashes(self.tokens, salt)
        self.replica = 0
        self.table: BlockTable | None = None
        self.computed = 0
        self.drafts: list[int] = []  # guesses at what follows `tokens`
        self.cached_tokens: int | None = None  # prefix-cache hits, when first admitted
        # Of the prompt's tokens from the second on, if this sample gathers them.
        self.scores: list[PromptLogprob] | None = None
        # A role's hooks. With `on_reserved`, the sequence pauses once it has its blocks, so
        # that the role can fill them. `on_prefilled` sees the blocks just before the first token.
        self.on_reserved: Callable[[BlockTable], None] | None = None
        self.on_prefilled: Callable[[BlockTable], None] | None = None
        self.on_admitted: Callable[[], None] | None = None
        self.on_advanced: Callable[[], None] | None = None
        self._deliver = deliver
        skipped = tokenizer.special - params.kept_tokens if params.skip_special_tokens else ()
        self._detokenizer = Detokenizer(tokenizer, prompt, skipped)
        self._stops = StopMatcher(params.stop, params.include_stop)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def streaming(self) -> bool:
        return self.pending == 1

    @property
    def unscored(self) -> range:
        """The positions that must yet be computed for their logits, cached or not."""
        return range(0) if self.scores is None else range(len(self.scores), self.prompt_length - 1)

    def advance(self, computed: int) -> None:
        assert self.table is not None
        self.computed = computed
        self.table.publish(self.hashes, computed)
        if self.on_advanced:
            self.on_advanced()

    def release(self) -> None:
        if self.table is not None:
            self.table.release()
        self.table, self.computed, self.drafts = None, 0, []

    def commit(self, sampled: Sampled) -> bool:
        """Appends and delivers a new token. Returns whether it ends the answer."""
        if self.guide and (failure := self.guide.failure):
            self._deliver(failure)
            return True
        if self.on_prefilled and self.table and not self.generated:
            self.on_prefilled(self.table)
        self._deliver(output := self.append(sampled))
        return output.finish_reason is not None

    def append(self, sampled: Sampled) -> Output:
        """The one place where a token joins an answer."""
        params, token = self.params, sampled.token
        self.tokens.append(token)
        stop_token = token in params.stop_tokens or token in params.end_tokens
        last = stop_token or self.generated >= params.max_tokens
        if self.guide and not last:
            self.guide.push(token)
        text = "" if stop_token and not params.include_stop else self._detokenizer.push(token)
        if last:
            text += self._detokenizer.flush()
        text, stop_text = self._stops.push(text, may_stop=self.generated > params.min_tokens)
        if stop_text is not None:
            return Output(self.index, sampled, text, "stop", stop_text)
        if not last:
            return Output(self.index, sampled, text)
        finish_reason = "stop" if stop_token else "length"
        stop_reason = token if token in params.stop_tokens else None
        return Output(self.index, sampled, text + self._stops.flush(), finish_reason, stop_reason)
