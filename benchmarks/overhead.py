"""What a decode step spends outside the model's kernels: Python, scheduling and top-p sampling."""

import asyncio
import contextlib
import gc
import statistics
import time
from unittest import mock

from baton.cli.up import DEFAULT_MODEL
from baton.shared.engine.job import Job
from baton.shared.ops.native.recording import Recording
from baton.shared.protocol.sampling import Sampling
from benchmarks.figures import spread
from benchmarks.inprocess import InProcess

STREAMS, ROUNDS = 64, 5


def share_outside_kernels(baton: InProcess, streams: int, generated: int) -> float:
    starts: list[float] = []
    inside: list[float] = []
    play = Recording.play

    def timed(*arguments: object) -> int:
        start, rows = time.perf_counter(), play(*arguments)
        inside.append(time.perf_counter() - start)
        return rows

    with mock.patch.object(Recording, "play", timed):
        prompts = baton.random_prompts(streams, 8)
        baton.run(
            prompts, generated, sampled=True, before_step=lambda: starts.append(time.perf_counter())
        )
    return 100 * (1 - sum(inside[-len(starts) : -1]) / (starts[-1] - starts[0]))


async def scheduling_time(baton: InProcess, waiting: int) -> float:
    """Microseconds to plan a step of full streams."""
    with contextlib.ExitStack() as stack:
        for prompt in baton.random_prompts(STREAMS + waiting, 1):
            job = stack.enter_context(Job(baton.engine, baton.tokenizer, prompt, Sampling(99)))
            await job.compute_here()
        await baton.engine.step()
        seconds = []
        for _ in range(200):
            start = time.perf_counter()
            baton.engine.schedulers[0].schedule()
            seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


def main() -> None:
    flags = DEFAULT_MODEL, "--quantization=w8a8", f"--max-num-seqs={STREAMS}"
    for blocks in (256, 16_384):
        with InProcess(*flags, f"--num-gpu-blocks-override={blocks}") as baton:
            for waiting in (0, 10_000):
                micros = asyncio.run(scheduling_time(baton, waiting))
                print(f"Scheduling with {blocks} blocks and {waiting} waiting: {micros:.0f} µs")
    with InProcess(*flags) as baton:
        gc.freeze()  # as a worker does
        for streams, generated in ((1, 48), (STREAMS, 6)):
            shares = [share_outside_kernels(baton, streams, generated) for _ in range(ROUNDS)]
            print(f"Outside the kernels at {streams} streams: {spread(shares, 1)}%")


if __name__ == "__main__":
    main()
