"""Sends a run's requests at its pace."""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from tqdm import tqdm

from baton.bench.client import Endpoint, Timing
from baton.bench.dataset import Sample


@dataclass(frozen=True)
class Load:
    rate: float = math.inf  # requests a second, arriving as a Poisson process
    concurrency: int | None = None
    progress_bar: bool = True

    async def run(
        self,
        session: aiohttp.ClientSession,
        endpoint: Endpoint,
        samples: Sequence[Sample],
        rng: random.Random,
    ) -> tuple[list[Timing], float]:
        """Each request's timing, and the run's duration. A wait for a free slot is not timed."""
        slots = asyncio.Semaphore(self.concurrency or len(samples))
        bar = tqdm(total=len(samples), unit="req", disable=not self.progress_bar)

        async def send(sample: Sample, arrival: float) -> Timing:
            await asyncio.sleep(arrival)
            async with slots:
                timing = await endpoint.time(session, sample)
            bar.update()
            return timing

        arrivals = [0.0]
        for _ in samples[1:]:
            arrivals.append(arrivals[-1] + rng.expovariate(self.rate))
        with bar:
            start = time.perf_counter()
            timings = await asyncio.gather(*map(send, samples, arrivals))
            return timings, time.perf_counter() - start
