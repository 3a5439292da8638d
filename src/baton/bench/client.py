"""One streamed request, timed."""

import json
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from baton.bench.dataset import Sample


@dataclass
class Timing:
    """Times are seconds since the request was sent."""

    prompt_tokens: int
    output_tokens: int = 0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carry a choice
    error: str | None = None


@dataclass(frozen=True)
class Endpoint:
    url: str
    settings: Mapping[str, Any]  # the body's other fields

    async def time(self, session: aiohttp.ClientSession, sample: Sample) -> Timing:
        timing = Timing(sample.prompt_tokens)
        try:
            await self._stream(session, sample, timing)
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            timing.error = str(error) or type(error).__name__
        return timing

    def _body(self, sample: Sample) -> dict[str, Any]:
        body = {"stream": True, "stream_options": {"include_usage": True}, **self.settings}
        body["max_tokens"] = sample.output_tokens
        if self.url.endswith("/chat/completions"):
            return body | {"messages": [{"role": "user", "content": sample.prompt}]}
        return body | {"prompt": sample.prompt}

    async def _stream(self, session: aiohttp.ClientSession, sample: Sample, timing: Timing) -> None:
        sent, finished = time.perf_counter(), False
        usage: dict[str, int] = {}
        async with session.post(self.url, json=self._body(sample)) as reply:
            if reply.status != 200:
                raise ValueError(f"HTTP {reply.status}: {(await reply.text())[:500]}")
            async for chunk in _chunks(reply):
                if "error" in chunk:
                    raise ValueError(f"The stream ended with an error: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    finished |= choice.get("finish_reason") is not None
                    timing.arrivals.append(time.perf_counter() - sent)
        if not finished:
            raise ValueError("The stream ended before the answer did.")
        timing.prompt_tokens = usage.get("prompt_tokens", sample.prompt_tokens)
        timing.output_tokens = usage.get("completion_tokens", len(timing.arrivals))


async def _chunks(reply: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in reply.content:
        name, _, data = line.strip().partition(b":")
        if name == b"data" and data.strip() != b"[DONE]":
            yield json.loads(data)
