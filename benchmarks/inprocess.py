"""Baton's whole engine, without HTTP, as llama-bench runs llama.cpp."""

import asyncio
import contextlib
import random
import time
from collections.abc import Sequence

from baton.assembly import policy
from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.engine.metrics import Metrics
from baton.shared.models.config import end_tokens
from baton.shared.models.loader import ModelPlan
from baton.shared.options import CacheOptions, ModelOptions, Speculation, StepLimits
from baton.shared.protocol.sampling import SamplingParams
from baton.shared.text.tokenizer import Tokenizer


class InProcess:
    def __init__(self, options: ModelOptions, speculation: Speculation | None = None) -> None:
        plan = ModelPlan(options)
        self.folder = plan.checkpoint.folder
        self.tokenizer = Tokenizer(self.folder)
        cache = CacheOptions(prefix_caching=False)
        self.engine = Engine(plan, cache, StepLimits(), Metrics(options.model), policy(speculation))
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
            sequences = [job.new_sequence() for job in jobs]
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
