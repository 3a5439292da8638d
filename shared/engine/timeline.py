"""Where one prompt's time went, for the latency metrics and the live page."""

import time

from baton.shared.engine.metrics import Metrics
from baton.shared.protocol.activity import Phases


class Timeline:
    """Records when a prompt arrived, was admitted, got its first token and ended. The times are
    monotonic, and each is None until it has come."""

    def __init__(self, prompt_tokens: int, metrics: Metrics) -> None:
        self.transfer_seconds = 0.0
        self._metrics = metrics
        self._prompt_tokens = prompt_tokens
        self._generated = 0
        self._arrival = time.monotonic()
        self._admitted: float | None = None
        self._first_token: float | None = None
        self._end: float | None = None
        self._latest_token: dict[int, float] = {}  # of each sample

    def note_admitted(self) -> None:
        self._admitted = self._admitted or time.monotonic()

    def note_computed(self) -> None:
        """Notes that the prompt is computed, which is when its first token is sampled."""
        self._first_token = time.monotonic()
        self._metrics.prompt_tokens.inc(self._prompt_tokens)
        self._metrics.first_token.observe(self._first_token - self._arrival)

    def note_token(self, sample: int) -> None:
        now = time.monotonic()
        if sample in self._latest_token:
            self._metrics.inter_token.observe(now - self._latest_token[sample])
        self._latest_token[sample] = now
        self._generated += 1
        self._metrics.generation_tokens.inc()

    def note_finished(self) -> None:
        """Notes that one of the samples has reached its end."""
        self._metrics.request_latency.observe(time.monotonic() - self._arrival)

    def note_end(self) -> None:
        """Notes that the request is over, whether it finished, failed or was abandoned."""
        self._end = self._end or time.monotonic()

    def phases(self, request: str) -> Phases:
        now = time.monotonic()
        end = self._end or now
        first_token = self._first_token or end
        admitted = self._admitted or first_token
        transfer = min(self.transfer_seconds, first_token - admitted)
        return Phases(
            request=request,
            number=self._arrival,
            age=now - self._arrival,
            queue=admitted - self._arrival,
            prefill=first_token - admitted - transfer,
            transfer=transfer,
            decode=end - first_token,
            prompt_tokens=self._prompt_tokens,
            output_tokens=self._generated,
            ended=self._end is not None,
        )
