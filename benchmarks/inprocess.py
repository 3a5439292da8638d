"""Baton's whole engine, without HTTP, as llama-bench runs llama.cpp."""

import asyncio
import contextlib
import random
import time
from collections.abc import Sequence

from baton.cli.engine_flags import worker_options
from baton.cli.main import build_parser
from baton.cli.parsing import normalize
from baton.cli.ranks import running_engine
from baton.shared.engine.job import Job
from baton.shared.models.config import end_tokens
from baton.shared.models.loader import ModelPlan
from baton.shared.parallel.layout import Seat
from baton.shared.protocol.sampling import SamplingParams
from baton.shared.text.tokenizer import Tokenizer


class InProcess(contextlib.ExitStack):
    def __init__(self, *flags: str) -> None:
        """`flags` are those of `baton serve`."""
        super().__init__()
        words = normalize(["serve", "--no-enable-prefix-caching", *flags])
        options = worker_options(build_parser().parse_args(words))
        plan = ModelPlan(options.model, Seat(options.parallel.layout))
        self.folder = plan.checkpoint.folder
        self.tokenizer = Tokenizer(self.folder)
        self.engine = self.enter_context(running_engine(plan, options))
        self._rng = random.Random(0)

    def random_prompts(self, count: int, length: int) -> list[list[int]]:
        vocabulary = range(self.engine.model.decoder.vocabulary)
        return [self._rng.choices(vocabulary, k=length) for _ in range(count)]

    def run(
        self, prompts: Sequence[list[int]], generated: int, may_end: bool = False
    ) -> tuple[float, float]:
        """Prompt tokens a second until every prompt has a token, then generated ones a second."""
        ends = end_tokens(self.folder) if may_end else frozenset()
        return asyncio.run(self._run(prompts, SamplingParams(generated + 1, end_tokens=ends)))

    async def _run(
        self, prompts: Sequence[list[int]], params: SamplingParams
    ) -> tuple[float, float]:
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(Job(self.engine, self.tokenizer, p, params)) for p in prompts
            ]
            sequences = [next(job.unstarted) for job in jobs]
            for sequence in sequences:
                self.engine.submit(sequence)
            start = time.perf_counter()
            while not all(sequence.generated for sequence in sequences):
                await self.engine.step()
            middle, before = time.perf_counter(), sum(sequence.generated for sequence in sequences)
            while await self.engine.step():
                pass
            end, after = time.perf_counter(), sum(sequence.generated for sequence in sequences)
        return sum(map(len, prompts)) / (middle - start), (after - before) / (end - middle)
