"""Baton's whole engine, without HTTP, as llama-bench runs llama.cpp."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.cli.main import build_parser
from baton.flags.engine_flags import worker_options
from baton.flags.parsing import normalize
from baton.runtime.engine import running_engine
from baton.shared.engine.job import Job
from baton.shared.models.config import end_tokens
from baton.shared.models.loader import ModelPlan
from baton.shared.parallel.layout import RankInfo
from baton.shared.protocol.sampling import Sampling
from baton.shared.text.tokenizer import Tokenizer


class InProcess(contextlib.ExitStack):
    def __init__(self, *flags: str) -> None:
        """`flags` are those of `baton serve`."""
        super().__init__()
        words = normalize(["serve", "--no-enable-prefix-caching", *flags])
        options = worker_options(build_parser().parse_args(words))
        plan = ModelPlan(options.model, RankInfo(options.parallel.layout))
        self.folder = plan.checkpoint.folder
        self.tokenizer = Tokenizer(self.folder)
        self.engine = self.enter_context(running_engine(plan, options))
        self._rng = random.Random(0)

    def random_prompts(self, count: int, length: int) -> list[list[int]]:
        vocabulary = range(self.engine.model.decoder.vocabulary)
        return [self._rng.choices(vocabulary, k=length) for _ in range(count)]

    def run(
        self,
        prompts: Sequence[list[int]],
        generated: int,
        may_end: bool = False,
        sampled: bool = False,
        before_step: Callable[[], None] = lambda: None,
    ) -> tuple[float, float]:
        """Prompt tokens a second until every prompt has a token, then generated ones a second.
        Greedy streams from random prompts soon repeat each other, and so share their experts."""
        ends = end_tokens(self.folder) if may_end else frozenset()
        params = Sampling(generated + 1, temperature=float(sampled), top_p=0.95, end_tokens=ends)
        return asyncio.run(self._run(prompts, params, before_step))

    async def _run(
        self, prompts: Sequence[list[int]], params: Sampling, before_step: Callable[[], None]
    ) -> tuple[float, float]:
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(
                    Job(self.engine, self.tokenizer, prompt, replace(params, seed=seed))
                )
                for seed, prompt in enumerate(prompts)
            ]
            sequences = [next(job.unstarted) for job in jobs]
            for sequence in sequences:
                self.engine.submit(sequence)
            start = time.perf_counter()
            while not all(sequence.generated for sequence in sequences):
                await self.engine.step()
            middle, before = time.perf_counter(), sum(sequence.generated for sequence in sequences)
            while self.engine.running:
                before_step()
                await self.engine.step()
            end, after = time.perf_counter(), sum(sequence.generated for sequence in sequences)
        return sum(map(len, prompts)) / (middle - start), (after - before) / (end - middle)
