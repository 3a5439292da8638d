"""Sends one streamed request, and records when its chunks arrive."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from baton import client
from baton.bench.dataset import Sample


@dataclass
class Timing:
    """The outcome of one request. Times are in seconds since the request was sent."""

    prompt_tokens: int
    output_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # the time of each chunk with a choice
    error: str | None = None
    text: str = ""
    sent: float = 0.0  # by time.perf_counter


@dataclass(frozen=True)
class Endpoint:
    url: str
    settings: Mapping[str, Any]  # request fields that are the same for every sample
    id_prefix: str | None = None  # With it, requests have an X-Request-Id that ends in a number.
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    async def time(
        self, session: aiohttp.ClientSession, sample: Sample, earlier: Sequence[str] = ()
    ) -> Timing:
        """Sends `sample` after the questions and answers in `earlier`, and times the reply."""
        timing, body = Timing(sample.prompt_tokens), self._body(sample, earlier)
        usage: dict[str, int] = {}
        name = self.id_prefix and f"{self.id_prefix}{next(self._numbers)}"
        headers = {"X-Request-Id": name} if name else None
        sent = timing.sent = time.perf_counter()
        try:
            async for chunk in client.stream(session, self.url, body, headers):
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    timing.arrivals.append(time.perf_counter() - sent)
                    delta = choice.get("delta", {})
                    texts = choice.get("text"), delta.get("reasoning"), delta.get("content")
                    timing.text += "".join(text or "" for text in texts)
            timing.prompt_tokens = usage.get("prompt_tokens", sample.prompt_tokens)
            timing.output_tokens = usage.get("completion_tokens", len(timing.arrivals))
        except client.FAILURES as error:
            timing.error = str(error) or type(error).__name__
        return timing

    def _body(self, sample: Sample, earlier: Sequence[str]) -> dict[str, Any]:
        body = {"stream_options": {"include_usage": True}, "max_tokens": sample.output_tokens}
        body |= self.settings
        if not self.url.endswith("/chat/completions"):
            return body | {"prompt": "\n".join([*earlier, sample.prompt])}
        turns = enumerate([*earlier, sample.prompt])
        roles = "user", "assistant"
        return body | {"messages": [{"role": roles[at % 2], "content": text} for at, text in turns]}
