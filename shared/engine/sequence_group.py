"""One prompt and its samples, on their way through the engine."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from baton.shared.engine.disk_cache import DiskPrefix
from baton.shared.engine.engine import Engine
from baton.shared.engine.kv_source import KVSource, KVUnavailableError
from baton.shared.engine.request import Request
from baton.shared.engine.routed_experts import ExpertFormat, ExpertLog
from baton.shared.engine.sequence import Sequence
from baton.shared.engine.timeline import Timeline
from baton.shared.engine.tokens import SharedPrompt, Tokens
from baton.shared.kv.pool import BlockHashes, Salt
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.handoff import Ticket
from baton.shared.protocol.pacing import pause
from baton.shared.protocol.sampling import Sampled, Sampling, TokenLogprobs
from baton.shared.text.output import OutputProcessor

Source = contextlib.AbstractAsyncContextManager[KVSource]

# A prompt has at most this many samples in the queue. More are made as those are admitted.
QUEUED_SAMPLES = 16
HASHED_BLOCKS = 1024  # in one turn of the event loop


@dataclass(frozen=True)
class TaskContext:
    """What the groups of one task share."""

    engine: Engine
    request: Request
    sampling: Sampling
    samples: int  # of each prompt
    salt: Salt
    new_output: Callable[[int], OutputProcessor]  # given the choice's number in the task
    emit: Callable[[Event | BaseException], None]


class Lender(Protocol):
    """Whoever lends a group's prompt to another worker."""

    def advanced(self) -> None:
        """More of the prompt is ready."""

    def closed(self, answered: bool) -> None:
        """The group is closed. If its task was `answered`, the caller gets the ticket."""


class SequenceGroup:
    """Submits a prompt's samples to the engine, and turns what the engine does with them into
    events. The first sample computes or loads the prompt. The others follow, and share its KV
    cache. Whoever makes a group must close it."""

    def __init__(self, context: TaskContext, number: int, prompt: list[int]) -> None:
        """The group is for the task's prompt `number`."""
        self.prompt = SharedPrompt(prompt)
        self.request = context.request
        self.sampling = context.sampling
        self.prompt_logprobs: list[TokenLogprobs] = []  # complete by the first token, if wanted
        self.timeline = Timeline(len(prompt), context.engine.metrics)
        self.first: Sequence | None = None  # from when it is submitted until the group closes
        self.ticket: Ticket | None = None  # if the prompt's KV cache is lent to another worker
        self._context = context
        self._engine = context.engine
        self._number = number
        self._hashes = BlockHashes(self.prompt.ids, context.salt)
        # Samples go by their index. Each is unsubmitted, then queued, then admitted.
        self._unsubmitted = deque(range(context.samples))
        self._queued: set[int] = set()
        self._sequences: dict[int, Sequence] = {}  # those that are submitted and unfinished
        self._outputs: dict[int, OutputProcessor] = {}  # those admitted or replayed, and unfinished
        self._replayed: dict[int, list[int]] = {}
        self._lender: Lender | None = None
        self._disk: DiskPrefix | None = None  # for the first sample
        self._prompt_experts = b""  # of all but its last token, which each sample computes
        self._hits = 0
        self._computed = False
        self._admitted = asyncio.Event()
        self._submitting: asyncio.Task[None] | None = None

    @property
    def cached_tokens(self) -> int:
        """Returns the prefix-cache hits, here or at the KV cache's source, whichever had more."""
        return min(self._hits, len(self.prompt) - 1)

    @property
    def prompt_hash(self) -> bytes:
        """Returns a hash with which two workers check that they have the same prompt."""
        return self._context.salt.hash(self.prompt.ids.tobytes())

    def replay(self, index: int, tokens: list[int]) -> Iterator[NewToken]:
        """Before `start`, gives a sample the tokens that another worker has produced for it."""
        if not tokens:
            return
        output = self._outputs[index] = self._context.new_output(self._choice(index))
        self._replayed[index] = tokens
        for token in tokens:
            if index not in self._outputs:
                raise ApiError("The tokens that were sent go past the end of an answer.")
            event = output.push(Sampled(token))
            if event.finish_reason:
                self._unsubmitted.remove(index)
                del self._outputs[index], self._replayed[index]
            yield replace(event, replayed=True)

    def lend(self, ticket: Ticket, lender: Lender) -> None:
        self.ticket, self._lender = ticket, lender

    def start(self, source: Source | None = None) -> None:
        """Submits the samples. With a `source`, their prompt is loaded and not computed."""
        self.request.borrows |= source is not None
        self._submitting = asyncio.create_task(self._submit_first(source))
        self._submitting.add_done_callback(self._report_failure)

    def close(self, answered: bool = False) -> None:
        """Takes the sequences out of the engine, whatever their state. It leaves no cycle of
        references, so that memory returns at once. It may be called more than once."""
        if self._submitting:
            self._submitting.cancel()
        for sequence in self._sequences.values():
            self._engine.abort(sequence)
        lender, self._lender, self._submitting, self.first = self._lender, None, None, None
        for samples in (self._unsubmitted, self._sequences, self._outputs, self._replayed):
            samples.clear()
        if lender:
            lender.closed(answered)

    def admitted(self, sequence: Sequence) -> None:
        if (index := sequence.index) not in self._queued:
            return
        self._queued.remove(index)
        if index not in self._outputs:
            self._outputs[index] = self._context.new_output(sequence.choice)
        sequence.grammar = self._outputs[index].grammar
        sequence.budget = self._outputs[index].budget
        if sequence is self.first:
            self._hits = sequence.computed
            self.timeline.note_admitted()
            self._admitted.set()
        else:
            self._submit_others()

    def advanced(self, sequence: Sequence) -> None:
        if self._lender:
            self._lender.advanced()
        if self._disk and sequence is self.first:
            self._disk.advanced(sequence)
        if self.sampling.max_tokens == 0 and not sequence.pending:
            self._note_computed()
            self.timeline.note_finished()

    def sampled(self, sequence: Sequence, sampled: Sampled) -> bool:
        if sequence.grammar and (failure := sequence.grammar.failure):
            self._context.emit(failure)
            return True
        if not self._computed:
            if sequence.experts:
                self._prompt_experts = sequence.experts.before(len(self.prompt) - 1)
            self._note_computed()
            self._submit_others()
        event = self._outputs[sequence.index].push(sampled)
        if event.finish_reason and (log := sequence.experts):
            shared = b"" if sequence is self.first else self._prompt_experts
            event.experts = log.form.as_npy(shared + log.before(len(sequence.tokens) - 1))
        self._context.emit(event)
        self.timeline.note_token(sequence.index)
        if event.finish_reason:
            self.timeline.note_finished(sequence.index, event.finish_reason)
            del self._sequences[sequence.index], self._outputs[sequence.index]
        return event.finish_reason is not None

    def _choice(self, index: int) -> int:
        return self._number * self._context.samples + index

    def _note_computed(self) -> None:
        self._computed = True
        self.timeline.note_computed()
        self._context.emit(
            PromptComputed(self._number, self.cached_tokens, self.prompt_logprobs, self.ticket)
        )

    def _next_sequence(self) -> Sequence:
        index = self._unsubmitted.popleft()
        tokens = Tokens(self.prompt, self._replayed.pop(index, ()))
        hashes = self._hashes.continued(tokens)
        sequence = Sequence(
            tokens, hashes, self.sampling, self, self.request, index, self._choice(index)
        )
        if (start := self.sampling.experts_from) is not None:
            form = ExpertFormat.of(self._engine.model.decoder)
            assert form is not None
            sequence.experts = ExpertLog(
                form, max(start, len(self.prompt) - 1 if self.first else 0)
            )
        self._sequences[index] = sequence
        self._queued.add(index)
        return sequence

    def _submit_others(self) -> None:
        while self._unsubmitted and len(self._queued) < QUEUED_SAMPLES:
            self._engine.submit(self._next_sequence())

    async def _submit_first(self, source: Source | None) -> None:
        if not self._unsubmitted:  # Every sample ended in the replay.
            return await _decline(source)
        computes_here = self.sampling.wants_experts_of(len(self.prompt))
        if computes_here:
            await _decline(source)
        await self._hash_prompt()
        has_new_sample = len(self._replayed) < len(self._unsubmitted)
        self.first = first = self._next_sequence()
        if self.sampling.prompt_logprobs is not None and has_new_sample:
            first.prompt_logprobs = self.prompt_logprobs
        if self._engine.disk:
            disk = await self._engine.disk.look_up(
                first.tokens, len(self.prompt), self._context.salt
            )
            self._disk, first.step_end = disk, disk.parting
            if disk.resume and not (source or computes_here) and first.prompt_logprobs is None:
                source, first.offered = contextlib.nullcontext(disk), disk.resume
        opened = None
        if source and not computes_here:
            with contextlib.suppress(KVUnavailableError):
                async with source as opened:
                    await self._load(first, opened)
        if opened is None:
            self._engine.submit(first)

    async def _hash_prompt(self) -> None:
        """Hashes the prompt's blocks a stretch at a time, so that admitting it need not."""
        pool = self._engine.schedulers[0].pool
        blocks = (len(self.prompt) - 1) // pool.block_size if pool.prefix_caching else 0
        for start in range(0, blocks, HASHED_BLOCKS):
            if start:
                await pause()
            self._hashes.of(min(start + HASHED_BLOCKS, blocks) - 1, pool)

    async def _load(self, sequence: Sequence, source: KVSource) -> None:
        """Reserves blocks, then fills those that the prefix cache did not. At least the last
        position is computed here, so that the first token is sampled like any other."""
        sequence.awaits_kv = True
        self._engine.submit(sequence)
        try:
            await source.keep_until(self._admitted)
            if not sequence.awaits_kv:
                return
            assert sequence.table is not None
            wanted = None if sequence.prompt_logprobs is None else self.sampling.prompt_logprobs
            end = sequence.table.resume_point(sequence.prompt_length - 1)
            async for loaded in source.load(sequence.table, sequence.computed, end, wanted):
                self.prompt_logprobs += loaded.logprobs
                self._hits = max(self._hits, loaded.cached_tokens)
                self.timeline.transfer_seconds += loaded.seconds
                sequence.advance(loaded.end)
        finally:
            if self._disk:  # A damaged entry changes it.
                sequence.step_end = self._disk.parting
            self._engine.resume(sequence)

    def _report_failure(self, submitting: "asyncio.Task[None]") -> None:
        error = None if submitting.cancelled() else submitting.exception()
        if error and not isinstance(error, RankLostError):  # The engine reports that itself.
            self._context.emit(error)


async def _decline(source: Source | None) -> None:
    """Ends the lease of a source that is not needed."""
    if source:
        with contextlib.suppress(KVUnavailableError):
            async with source:
                pass
