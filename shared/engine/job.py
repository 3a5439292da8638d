"""One prompt inside a worker: its samples, and the tokens that they produce."""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from baton.shared.engine.engine import Engine
from baton.shared.engine.sequence import Sequence
from baton.shared.engine.timeline import Timeline
from baton.shared.kv.pool import chain_hash
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, Ticket
from baton.shared.protocol.sampling import Output, PromptLogprob, Sampled, Sampling
from baton.shared.text.guide import Guide
from baton.shared.text.tokenizer import Tokenizer


class Job:
    """A context manager: on any exit, cancellation included, its sequences leave the engine."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        prompt: list[int],
        params: Sampling,
        samples: int = 1,
        salt: str = "",
        guide: Guide | None = None,
    ) -> None:
        self.prompt = prompt
        self.samples = samples
        self.ticket: Ticket | None = None  # set by the prefill role, for the reply
        self.cached_elsewhere = 0  # set by the decode role: prefill's prefix-cache hits
        self.scores: list[PromptLogprob] = []  # whole by the first token, if `params` asks for them
        self.timeline = Timeline(len(prompt))
        self._engine = engine
        self._salt = salt
        self._sequences = [
            Sequence(prompt, params, tokenizer, self._deliver, index, salt, guide and guide.copy())
            for index in range(samples)
        ]
        for sequence in self._sequences:
            sequence.on_admitted = self.timeline.admit
        self._live = list(self._sequences)
        self.unstarted: Iterator[Sequence] = iter(self._live)  # for a role to submit
        self._unfinished = samples
        self._outputs: asyncio.Queue[Output | BaseException] = asyncio.Queue()
        self._prefilled = asyncio.Event()
        self._starter: asyncio.Task[None] | None = None
        self._last_token: dict[int, float] = {}
        self._choose_scorer()

    def __enter__(self) -> "Job":
        if self._engine.failure:
            raise self._engine.failure
        self._engine.on_failure.add(self._outputs.put_nowait)
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.on_failure.discard(self._outputs.put_nowait)
        self.timeline.end = time.monotonic()
        if self._starter:
            self._starter.cancel()
        for sequence in self._sequences:
            self._engine.abort(sequence)

    @property
    def cached_tokens(self) -> int:
        hits = min(self.cached_elsewhere, len(self.prompt) - 1)
        return max(hits, self._sequences[0].cached_tokens or 0)

    @property
    def prompt_hash(self) -> bytes:
        """Lets two workers check that they rendered and tokenized the same prompt."""
        return chain_hash(self._salt.encode(), self.prompt)

    def replay(self, sent: list[list[int]]) -> Iterator[Output]:
        """Commits the tokens that another worker has produced already, before any sample starts.
        That restores all state, down to half a character or half a stop string."""
        for sequence, tokens in zip(self._sequences, sent, strict=False):
            for token in tokens:
                if sequence not in self._live:
                    raise ApiError(f"{FIELD} holds tokens past the end of an answer.", FIELD)
                yield (output := sequence.append(Sampled(token)))
                if output.finish_reason:
                    self._unfinished -= 1
                    self._live.remove(sequence)
        self._choose_scorer()

    def _choose_scorer(self) -> None:
        """The first sample scores the prompt for all, as long as any has yet to begin."""
        wanted = any(s.params.prompt_logprobs is not None and not s.generated for s in self._live)
        if self._live:
            self._live[0].scores = self.scores if wanted else None

    def start(self, starter: Coroutine[Any, Any, None]) -> None:
        """`starter` gets all the samples into the engine. What it raises, the reader gets."""
        self._starter = asyncio.create_task(starter)
        self._starter.add_done_callback(self._report_failure)

    async def compute_here(self) -> None:
        """Submits the remaining samples. They wait for the first, to find its prompt cached."""
        for sequence in self.unstarted:
            if sequence is not self._live[0]:
                await self._prefilled.wait()
            self._engine.submit(sequence)

    def __aiter__(self) -> "Job":
        return self

    async def __anext__(self) -> Output:
        if self._unfinished == 0:
            raise StopAsyncIteration
        output = await self._outputs.get()
        if isinstance(output, BaseException):
            raise output
        self._unfinished -= output.finish_reason is not None
        return output

    def _report_failure(self, starter: asyncio.Task[None]) -> None:
        if not starter.cancelled() and (error := starter.exception()):
            self._outputs.put_nowait(error)

    def _deliver(self, output: Output | ApiError) -> None:
        self._outputs.put_nowait(output)
        if isinstance(output, ApiError):
            return
        metrics, timeline, now = self._engine.metrics, self.timeline, time.monotonic()
        timeline.generated += 1
        if not self._prefilled.is_set():
            self._prefilled.set()
            timeline.first_token = now
            metrics.prompt_tokens.inc(len(self.prompt))
            metrics.first_token.observe(now - timeline.arrival)
        if output.index in self._last_token:
            metrics.inter_token.observe(now - self._last_token[output.index])
        self._last_token[output.index] = now
        metrics.generation_tokens.inc()
        if output.finish_reason:
            metrics.request_latency.observe(now - timeline.arrival)
