"""Sends a bench's requests at a chosen rate and concurrency."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from tqdm import tqdm

from baton.bench.client import Endpoint, Timing
from baton.bench.dataset import Conversation


@dataclass(frozen=True)
class Ramp:
    """A rate that changes from the first conversation to the last."""

    start: float
    end: float
    exponential: bool

    def rate_at(self, progress: float) -> float:
        if self.exponential:
            return self.start * math.pow(self.end / self.start, progress)
        return self.start + (self.end - self.start) * progress


@dataclass(frozen=True)
class Load:
    rate: float = math.inf  # conversations a second
    concurrency: int | None = None
    progress_bar: bool = True
    burstiness: float = 1.0  # The shape of the gaps' gamma distribution: 1 is a Poisson process.
    ramp: Ramp | None = None  # If it is set, it replaces `rate`.

    def arrivals(self, count: int, rng: random.Random) -> list[float]:
        def gap(number: int) -> float:
            shape = self.burstiness
            rate = self.ramp.rate_at(number / (count - 1)) if self.ramp else self.rate
            return (1 if shape == math.inf else rng.gammavariate(shape, 1 / shape)) / rate

        return list(itertools.accumulate(map(gap, range(1, count)), initial=0.0))

    async def run(
        self,
        session: aiohttp.ClientSession,
        endpoint: Endpoint,
        conversations: Sequence[Conversation],
        rng: random.Random,
    ) -> tuple[list[Timing], float]:
        """Returns each request's timing and the run's duration. A request's timing leaves out its
        wait for the concurrency limit."""
        slots = asyncio.Semaphore(self.concurrency or len(conversations))
        bar = tqdm(total=sum(map(len, conversations)), unit="req", disable=not self.progress_bar)
        timings: list[Timing] = []

        async def converse(conversation: Conversation, arrival: float) -> None:
            earlier: list[str] = []
            await asyncio.sleep(arrival)
            async with slots:
                for sample in conversation:
                    timings.append(timing := await endpoint.time(session, sample, earlier))
                    bar.update()
                    if timing.error:
                        return
                    earlier += [sample.prompt, timing.text]

        arrivals = self.arrivals(len(conversations), rng)
        with bar:
            start = time.perf_counter()
            await asyncio.gather(*map(converse, conversations, arrivals))
            return timings, time.perf_counter() - start
