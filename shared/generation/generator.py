"""Runs tasks on the engine and yields their events. It knows nothing of HTTP or of any dialect."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import replace

from baton.shared.engine.engine import Engine
from baton.shared.engine.request import Request
from baton.shared.engine.routed_experts import ExpertFormat
from baton.shared.engine.sequence_group import SequenceGroup, TaskContext
from baton.shared.generation.checks import check_task
from baton.shared.generation.event_queue import EventQueue
from baton.shared.generation.model_text import ModelText
from baton.shared.kv.pool import BlockHashes, Salt
from baton.shared.protocol.cost import expected_tokens
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.limits import MAX_REPLY_BYTES
from baton.shared.protocol.pacing import pause
from baton.shared.protocol.task import Task
from baton.shared.text.grammar_matcher import GrammarMatcher
from baton.shared.text.output import OutputProcessor

# Starts the group of a task's prompt, given the prompt's number. If the request asks for a
# hand-off, a worker's starter lends the prompt to another worker or loads it from one.
Starter = Callable[[int, SequenceGroup], None]

# One turn of the event loop starts prompts of about this many tokens in all. Each counts for at
# least PROMPT_TOKENS, because it may open a socket.
TURN_TOKENS, PROMPT_TOKENS = 1 << 16, 1 << 11


def compute_here(number: int, group: SequenceGroup) -> None:
    group.start()


class Generator:
    def __init__(self, engine: Engine, text: ModelText) -> None:
        self._engine = engine
        self._text = text

    async def generate(
        self,
        task: Task,
        start: Starter = compute_here,
        sent: list[list[int]] | None = None,
        cached_tokens: int | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Closing the generator, or cancelling whoever waits on it, stops the work.

        After a failover, `sent` has each choice's tokens so far. They are yielded again, marked as
        replayed, and generation goes on from them. If the task's one prompt had `cached_tokens` on
        the worker that made them, the events say so too.
        """
        sent, samples = sent or [], task.samples
        self.check(task, sent)
        if task.sampling.max_tokens == 0:
            raise ApiError("max_tokens must be at least 1.", "max_tokens")
        grammar = await self._text.grammars.matcher(task.grammar) if task.grammar else None
        events, unfinished = EventQueue(self._engine.wake, task.priority), task.choices
        groups: list[SequenceGroup] = []
        if cached_tokens is not None:
            yield PromptComputed(0, cached_tokens, (), None)
        with self._context(task, grammar, events.request, events.put) as context:
            try:
                async for number in _in_turns(task):
                    groups.append(SequenceGroup(context, number, task.prompts[number].tokens))
                    for index, tokens in enumerate(sent[number * samples : (number + 1) * samples]):
                        for token in groups[-1].replay(index, tokens):
                            unfinished -= token.finish_reason is not None
                            yield token
                    start(number, groups[-1])
                while unfinished:
                    event = await events.get()
                    if cached_tokens is not None and isinstance(event, PromptComputed):
                        event = replace(event, cached_tokens=cached_tokens)
                    unfinished -= isinstance(event, NewToken) and event.finish_reason is not None
                    yield event
            finally:
                for group in groups:
                    group.close(answered=not unfinished)

    @contextlib.contextmanager
    def prompt_only(self, task: Task) -> Iterator[SequenceGroup]:
        """Yields the group of a task from `Task.for_prefill`, for the caller to start. It has no
        answer, so its events are dropped."""
        self.check(task)
        if task.choices != 1 or task.sampling.max_tokens:
            raise ApiError("A lease is for one prompt, and for no answer.")
        with (
            self._context(task, None, Request(task.priority), lambda event: None) as context,
            contextlib.closing(SequenceGroup(context, 0, task.prompts[0].tokens)) as group,
        ):
            yield group

    async def uncached_tokens(self, task: Task) -> list[int]:
        """Returns how many tokens of each prompt this engine would have to compute."""
        prompts = [prompt.tokens for prompt in task.prompts]
        if task.sampling.prompt_logprobs is not None:  # The prefix cache holds no logprobs.
            return list(map(len, prompts))
        engine, salt, counts = self._engine, Salt(task.cache_salt), []
        async for number in _in_turns(task):
            length = len(tokens := prompts[number])
            cached = engine.cached_tokens(BlockHashes(tokens, salt), length)
            if engine.disk:
                cached = max(cached, (await engine.disk.look_up(tokens, length, salt)).resume)
            counts.append(length - cached)
        return counts

    def check(self, task: Task, sent: list[list[int]] | None = None) -> None:
        """Raises an `ApiError` unless this engine can run the task."""
        check_task(task, sent or [], self._text.vocabulary, self._engine.max_model_len)
        self.expert_bytes(task)

    def expert_bytes(self, task: Task) -> int:
        """Returns about how much of the reply the routed experts take, in base64."""
        if (start := task.sampling.experts_from) is None:
            return 0
        field = "return_routed_experts"
        if not (form := ExpertFormat.of(self._engine.model.decoder)):
            raise ApiError(f"{field} needs a model that has experts.", field)
        tokens = task.samples * sum(max(0, len(each.tokens) - start) for each in task.prompts)
        tokens += expected_tokens(task, self._engine.max_model_len)
        if (size := tokens * form.token_bytes * 4 // 3) > MAX_REPLY_BYTES:
            raise ApiError(
                f"The routed experts would take about {size:,} bytes, but a reply may take "
                f"{MAX_REPLY_BYTES:,}. Ask for fewer samples, or set routed_experts_prompt_start.",
                field,
            )
        return size

    @contextlib.contextmanager
    def _context(
        self,
        task: Task,
        grammar: GrammarMatcher | None,
        request: Request,
        emit: Callable[[Event | BaseException], None],
    ) -> Iterator[TaskContext]:
        """Within the block, a failure of the engine is emitted too."""
        engine, tokenizer = self._engine, self._text.tokenizer
        if engine.failure:
            raise engine.failure

        def new_output(choice: int) -> OutputProcessor:
            return OutputProcessor(task, choice, tokenizer, grammar)

        salt = Salt(task.cache_salt)
        engine.on_failure.add(emit)
        try:
            yield TaskContext(engine, request, task.sampling, task.samples, salt, new_output, emit)
        finally:
            engine.on_failure.discard(emit)


async def _in_turns(task: Task) -> AsyncIterator[int]:
    """Yields the number of each prompt, and lets the event loop run now and then."""
    tokens = 0
    for number, prompt in enumerate(task.prompts):
        if tokens >= TURN_TOKENS:
            await pause()
            tokens = 0
        tokens += max(len(prompt.tokens), PROMPT_TOKENS)
        yield number
