"""Runs tasks on the engine and yields their events. It knows nothing of HTTP or of any dialect."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator

from baton.shared.engine.engine import Engine
from baton.shared.engine.sequence_group import SequenceGroup
from baton.shared.generation.checks import check_task
from baton.shared.generation.model_text import ModelText
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken
from baton.shared.protocol.task import Task
from baton.shared.text.grammar_matcher import GrammarMatcher
from baton.shared.text.output import OutputProcessor

# Starts the group of a task's prompt, given the prompt's number. This is where a role steps in.
Starter = Callable[[int, SequenceGroup], None]


def compute_here(number: int, group: SequenceGroup) -> None:
    group.start()


class Generator:
    def __init__(self, engine: Engine, text: ModelText) -> None:
        self._engine = engine
        self._text = text

    async def generate(
        self, task: Task, start: Starter = compute_here, sent: list[list[int]] | None = None
    ) -> AsyncGenerator[Event, None]:
        """Closing the generator, or cancelling whoever waits on it, stops the work.

        After a failover, `sent` has each choice's tokens so far. They are yielded again, marked as
        replayed, and generation goes on from them.
        """
        sent, samples = sent or [], task.samples
        self.check(task, sent)
        if task.sampling.max_tokens == 0:
            raise ApiError("max_tokens must be at least 1.", "max_tokens")
        grammar = await self._text.grammars.matcher(task.grammar) if task.grammar else None
        events: asyncio.Queue[Event | BaseException] = asyncio.Queue()
        with self._groups(task, grammar, events.put_nowait) as groups:
            for number, group in enumerate(groups):
                for token in group.replay(sent[number * samples : (number + 1) * samples]):
                    yield token
            for number, group in enumerate(groups):
                start(number, group)
            unfinished = sum(len(group.unfinished) for group in groups)
            while unfinished:
                if isinstance(event := await events.get(), BaseException):
                    raise event
                unfinished -= isinstance(event, NewToken) and event.finish_reason is not None
                yield event

    @contextlib.contextmanager
    def prompt_only(self, task: Task) -> Iterator[SequenceGroup]:
        """The group of a task from `Task.for_prefill`, for the caller to start. It has no answer,
        so its events are dropped."""
        self.check(task)
        if task.choices != 1 or task.sampling.max_tokens:
            raise ApiError("A lease is for one prompt, and for no answer.")
        with self._groups(task, None, lambda event: None) as (group,):
            yield group

    def uncached_tokens(self, task: Task) -> list[int]:
        """How many tokens of each prompt this engine would have to compute."""
        prompts = [prompt.tokens for prompt in task.prompts]
        if task.sampling.prompt_logprobs is not None:  # The prefix cache holds no logprobs.
            return list(map(len, prompts))
        return [len(each) - self._engine.cached_tokens(each, task.cache_salt) for each in prompts]

    def check(self, task: Task, sent: list[list[int]] | None = None) -> None:
        """Raises an `ApiError` unless this engine can run the task."""
        check_task(task, sent or [], self._text.vocabulary, self._engine.max_model_len)

    @contextlib.contextmanager
    def _groups(
        self,
        task: Task,
        grammar: GrammarMatcher | None,
        emit: Callable[[Event | BaseException], None],
    ) -> Iterator[list[SequenceGroup]]:
        """A group for each prompt. On any exit, their sequences leave the engine."""
        engine, tokenizer = self._engine, self._text.tokenizer
        if engine.failure:
            raise engine.failure
        with contextlib.ExitStack() as stack:
            engine.on_failure.add(emit)
            stack.callback(engine.on_failure.discard, emit)
            groups = []
            for number in range(len(task.prompts)):
                choices = range(number * task.samples, (number + 1) * task.samples)
                outputs = [OutputProcessor(task, choice, tokenizer, grammar) for choice in choices]
                groups.append(SequenceGroup(engine, task, number, outputs, emit))
                stack.callback(groups[-1].close)
            yield groups
