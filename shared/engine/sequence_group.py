"""One prompt and its samples, on their way through the engine."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from baton.shared.engine.engine import Engine
from baton.shared.engine.kv_source import KVSource, KVUnavailableError
from baton.shared.engine.sequence import Sequence
from baton.shared.engine.timeline import Timeline
from baton.shared.kv.pool import chain_hash
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.sampling import Sampled, TokenLogprobs
from baton.shared.protocol.task import Task
from baton.shared.text.output import OutputProcessor

Source = contextlib.AbstractAsyncContextManager[KVSource]


class SequenceGroup:
    """It owns a sequence for each sample, gets them into the engine, and turns what the engine
    does with them into events. Whoever makes a group must close it."""

    def __init__(
        self,
        engine: Engine,
        task: Task,
        number: int,
        outputs: list[OutputProcessor],
        emit: Callable[[Event | BaseException], None],
    ) -> None:
        """The group is for the task's prompt `number`. `outputs` has one entry for each sample."""
        self.prompt = task.prompts[number].tokens
        self.prompt_logprobs: list[TokenLogprobs] = []  # complete by the first token, if wanted
        self.timeline = Timeline(len(self.prompt), engine.metrics)
        self.unfinished = [  # as of `start`
            Sequence(self.prompt, task.sampling, self, index, task.cache_salt, output.grammar)
            for index, output in enumerate(outputs)
        ]
        self.ticket: Ticket | None = None  # if the prompt's KV cache is lent to another worker
        self._engine = engine
        self._number = number
        self._salt = task.cache_salt
        self._outputs = outputs
        self._emit = emit
        self._on_advance: Callable[[], None] = lambda: None
        self._source_hits = 0
        self._admitted = asyncio.Event()
        self._computed = asyncio.Event()
        self._submitting: asyncio.Task[None] | None = None

    @property
    def first(self) -> Sequence:
        """The sample that computes or loads the prompt. The others find it in the prefix cache."""
        return self.unfinished[0]

    @property
    def cached_tokens(self) -> int:
        """Prefix-cache hits, here or at the KV cache's source, whichever had more."""
        return max(min(self._source_hits, len(self.prompt) - 1), self.first.cached_tokens or 0)

    @property
    def prompt_hash(self) -> bytes:
        """Lets two workers check that they have the same prompt."""
        return chain_hash(self._salt.encode(), self.prompt)

    def replay(self, sent: list[list[int]]) -> Iterator[NewToken]:
        """Before `start`, appends the tokens that another worker has produced for each sample."""
        for sequence, tokens in zip(list(self.unfinished), sent, strict=False):
            for token in tokens:
                if sequence not in self.unfinished:
                    raise ApiError("The tokens that were sent go past the end of an answer.")
                sequence.tokens.append(token)
                event = self._outputs[sequence.index].push(Sampled(token))
                if event.finish_reason:
                    self.unfinished.remove(sequence)
                yield replace(event, replayed=True)

    def lend(self, ticket: Ticket, on_advance: Callable[[], None]) -> None:
        """Notes that the prompt is lent. `on_advance` is called whenever more of it is ready."""
        self.ticket, self._on_advance = ticket, on_advance

    def start(self, source: Source | None = None) -> None:
        """Submits the samples. With a `source`, their prompt is loaded and not computed."""
        if any(s.params.prompt_logprobs is not None and not s.generated for s in self.unfinished):
            self.first.prompt_logprobs = self.prompt_logprobs
        self._submitting = asyncio.create_task(self._submit(source))
        self._submitting.add_done_callback(self._report_failure)

    def close(self) -> None:
        """Takes the sequences out of the engine, whatever their state."""
        self.timeline.note_end()
        if self._submitting:
            self._submitting.cancel()
        for sequence in self.unfinished:
            self._engine.abort(sequence)

    def admitted(self, sequence: Sequence) -> None:
        self.timeline.note_admitted()
        if sequence.awaits_kv:
            self._admitted.set()

    def advanced(self, sequence: Sequence) -> None:
        self._on_advance()
        if sequence.params.max_tokens == 0 and not sequence.pending:
            self._note_computed()
            self.timeline.note_finished()

    def sampled(self, sequence: Sequence, sampled: Sampled) -> bool:
        if sequence.grammar and (failure := sequence.grammar.failure):
            self._emit(failure)
            return True
        if not self._computed.is_set():
            self._note_computed()
        self._emit(event := self._outputs[sequence.index].push(sampled))
        self.timeline.note_token(sequence.index)
        if event.finish_reason:
            self.timeline.note_finished()
        return event.finish_reason is not None

    def _note_computed(self) -> None:
        self._computed.set()
        self.timeline.note_computed()
        self._emit(
            PromptComputed(self._number, self.cached_tokens, self.prompt_logprobs, self.ticket)
        )

    async def _submit(self, source: Source | None) -> None:
        unsubmitted = iter(self.unfinished)
        if source:
            with contextlib.suppress(KVUnavailableError):
                async with source as opened:
                    for sequence in unsubmitted:  # In turn, so that each finds the first's blocks.
                        await self._load(sequence, opened)
        for sequence in unsubmitted:
            if sequence is not self.first:
                await self._computed.wait()
            self._engine.submit(sequence)

    async def _load(self, sequence: Sequence, source: KVSource) -> None:
        """Reserves blocks, then fills those that the prefix cache did not. The last position is
        computed here, so that the first token is sampled like any other."""
        self._admitted.clear()
        sequence.awaits_kv = True
        self._engine.submit(sequence)
        try:
            await source.keep_until(self._admitted)
            assert sequence.table is not None
            wanted = None if sequence.prompt_logprobs is None else sequence.params.prompt_logprobs
            end = sequence.prompt_length - 1
            async for loaded in source.load(sequence.table, sequence.computed, end, wanted):
                self.prompt_logprobs += loaded.logprobs
                self._source_hits = loaded.cached_tokens
                self.timeline.transfer_seconds += loaded.seconds
                sequence.advance(loaded.end)
        finally:
            self._engine.resume(sequence)

    def _report_failure(self, submitting: "asyncio.Task[None]") -> None:
        if not submitting.cancelled() and (error := submitting.exception()):
            self._emit(error)
