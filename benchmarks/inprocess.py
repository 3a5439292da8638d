"""Times Baton's generation core without HTTP, as llama-bench times llama.cpp."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self
from unittest import mock

from msgspec.structs import replace

from baton.cli.main import build_parser
from baton.flags.engine_flags import worker_options
from baton.flags.parsing import normalize
from baton.runtime.background import BackgroundCore
from baton.shared.generation.core import Core
from baton.shared.protocol.events import NewToken
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Prompt, Task


class Run(NamedTuple):
    prefill: float  # prompt tokens a second, until every prompt has its first token
    decode: float  # generated tokens a second, from then on
    probes: list[Any]  # the probe's value at that moment, and after each later step


class InProcess(BackgroundCore):
    def __init__(self, *flags: str) -> None:
        """`flags` are those of `baton serve`. Unless they say so, nothing is cached or drafted."""
        plain = "--no-enable-prefix-caching", "--speculative-config.method=none"
        words = normalize(["serve", *plain, *flags])
        options = worker_options(build_parser().parse_args(words))
        super().__init__(options)
        self._step_tokens = options.limits.tokens
        self.engine, self.tokenizer = self.core.engine, self.core.text.tokenizer
        self._rng = random.Random(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def random_prompts(self, count: int, length: int) -> list[list[int]]:
        vocabulary = range(self.engine.model.decoder.vocabulary)
        return [self._rng.choices(vocabulary, k=length) for _ in range(count)]

    def measure(
        self,
        prompts: Sequence[list[int]],
        generated: int,
        may_end: bool = False,
        sampled: bool = False,
        probe: Callable[[], Any] = lambda: None,
    ) -> Run:
        """Runs the prompts as one batch, and times `generated` tokens after the last prefill.

        Random prompts should be `sampled`, because their greedy answers soon repeat each other and
        so share their experts.
        """
        if len(prompts) > self._step_tokens:
            raise ValueError(f"A step of {self._step_tokens} tokens cannot hold all the streams.")
        ends = self.core.text.end_tokens if may_end else frozenset()
        # The first streams decode while later prompts are computed, and must not end meanwhile.
        for_prompts = self._step_tokens + 1 - len(prompts)  # the least that a step has
        meanwhile = math.ceil(sum(map(len, prompts[1:])) / for_prompts) if generated else 0
        most = 1 + meanwhile + generated
        params = Sampling(most, temperature=float(sampled), top_p=0.95, end_tokens=ends)
        tasks = [Task([Prompt(each)], replace(params, seed=i)) for i, each in enumerate(prompts)]
        return self.run(lambda core: _measure(core, tasks, generated, probe))


async def _measure(core: Core, tasks: list[Task], generated: int, probe: Callable[[], Any]) -> Run:
    # Unlike `step`, which may be under way, `commit` is looked up anew after the arithmetic.
    scheduler = core.engine.schedulers[0]
    commit, step_ends, probes = scheduler.commit, list[float](), []

    def timed_commit(*arguments: Any) -> None:
        commit(*arguments)
        step_ends.append(time.perf_counter())
        probes.append(probe())

    async def steps_of_tokens(task: Task) -> list[int]:
        events = core.generator.generate(task)
        return [len(step_ends) - 1 async for event in events if isinstance(event, NewToken)]

    with mock.patch.object(scheduler, "commit", timed_commit):
        start = time.perf_counter()
        answers = await asyncio.gather(*map(steps_of_tokens, tasks))
    last_prefill = max(steps[0] for steps in answers)
    prompt_tokens = sum(len(task.prompts[0].tokens) for task in tasks)
    last = max(steps[: 1 + generated][-1] for steps in answers)
    decoded = sum(last_prefill < each <= last for steps in answers for each in steps)
    middle = step_ends[last_prefill]
    decode_rate = decoded / (step_ends[last] - middle) if decoded else 0.0
    return Run(prompt_tokens / (middle - start), decode_rate, probes[last_prefill : last + 1])
