"""Where one prompt's time went, for the latency metrics and the live page."""

import time
from collections import Counter
from collections.abc import Sequence

from baton.shared.engine.metrics import Metrics
from baton.shared.protocol.activity import Times, TokenGaps


class Timeline:
    """Records when a prompt arrived, was admitted and got its tokens. The times are monotonic, and
    each is None until it has come."""

    def __init__(self, prompt_tokens: int, metrics: Metrics) -> None:
        self.transfer_seconds = 0.0
        self.finish_reasons: set[str] = set()
        self._metrics = metrics
        self._prompt_tokens = prompt_tokens
        self.generated = 0
        self._arrival = time.monotonic()
        self._admitted: float | None = None
        self.first_token: float | None = None
        self._gaps = TokenGaps()
        self._tokens: Counter[int] = Counter()  # of each sample

    def note_admitted(self) -> None:
        if self._admitted is None:
            self._admitted = time.monotonic()
            self._metrics.queue_time.observe(self._admitted - self._arrival)

    def note_computed(self) -> None:
        """Notes that the prompt is computed, which is when its first token is sampled."""
        self.first_token = time.monotonic()
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        self._metrics.first_token.observe(self.first_token - self._arrival)

    def note_token(self, sample: int) -> None:
        if (gap := self._gaps.note(sample, time.monotonic())) is not None:
            self._metrics.inter_token.observe(gap)
        self._tokens[sample] += 1
        self.generated += 1
        self._metrics.generation_tokens.inc()

    def note_finished(self, sample: int = 0, reason: str = "length") -> None:
        """Notes that a sample has reached its end. As in vLLM, each counts as a request."""
        metrics, now, tokens = self._metrics, time.monotonic(), self._tokens.pop(sample, 0)
        first_token = self.first_token or now
        admitted = self._admitted or first_token
        self.finish_reasons.add(reason)
        metrics.successes[reason].inc()
        metrics.request_latency.observe(now - self._arrival)
        metrics.prefill_time.observe(first_token - admitted)
        metrics.decode_time.observe(now - first_token)
        metrics.inference_time.observe(now - admitted)
        metrics.prompt_length.observe(self._prompt_tokens)
        metrics.answer_length.observe(tokens)
        if tokens > 1:
            metrics.token_time.observe((now - first_token) / (tokens - 1))

    @property
    def queue_seconds(self) -> float:
        return (self._admitted or self.first_token or time.monotonic()) - self._arrival

    @staticmethod
    def summary(timelines: Sequence["Timeline"]) -> Times | None:
        """Sums up a request's prompts until now. It returns None before the first token."""
        begun = [(each.first_token, each) for each in timelines if each.first_token]
        if not begun:
            return None
        first_token, first = min(begun, key=lambda pair: pair[0])
        admitted = first._admitted or first_token
        transfer = min(first.transfer_seconds, first_token - admitted)
        return Times(
            queue=first.queue_seconds,
            prefill=first_token - admitted - transfer,
            transfer=transfer,
            decode=time.monotonic() - first_token,
            prompt_tokens=sum(each._prompt_tokens for each in timelines),
            output_tokens=sum(each.generated for each in timelines),
            token_gap=TokenGaps.mean(*(each._gaps for each in timelines)),
        )
