"""What a decode step spends outside the model's kernels: Python, scheduling and top-p sampling."""

import asyncio
import contextlib
import gc
import statistics
import time
from unittest import mock

from baton.cli.up import DEFAULT_MODEL
from baton.shared.engine.plan import StepPlan
from baton.shared.engine.scheduler import Scheduler
from baton.shared.generation.core import Core
from baton.shared.ops.native.recording import Recording
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Prompt, Task
from benchmarks.figures import spread
from benchmarks.inprocess import InProcess

STREAMS, ROUNDS = 64, 5


def share_outside_kernels(baton: InProcess, streams: int, generated: int) -> float:
    """Returns the percentage of the decode steps' time that the kernels do not take."""
    inside, play = 0.0, Recording.play

    def timed(*arguments: object) -> int:
        nonlocal inside
        start, rows = time.perf_counter(), play(*arguments)
        inside += time.perf_counter() - start
        return rows

    with mock.patch.object(Recording, "play", timed):
        prompts = baton.random_prompts(streams, 8)
        run = baton.measure(
            prompts, generated, sampled=True, probe=lambda: (time.perf_counter(), inside)
        )
    (start, inside_before), (end, inside_after) = run.probes[0], run.probes[-1]
    return 100 * (1 - (inside_after - inside_before) / (end - start))


def scheduling_time(baton: InProcess, waiting: int) -> float:
    """Returns the microseconds that it takes to schedule one pass of a full batch."""
    seconds, schedule = list[float](), Scheduler.schedule
    tasks = [Task([Prompt(p)], Sampling(99)) for p in baton.random_prompts(STREAMS + waiting, 1)]

    async def measure(core: Core) -> None:
        measured = asyncio.Event()

        def repeated(scheduler: Scheduler, passes: int) -> StepPlan:
            while scheduler.running == STREAMS and len(seconds) < 200:
                start = time.perf_counter()
                schedule(scheduler)
                seconds.append(time.perf_counter() - start)
                measured.set()
            return schedule(scheduler)

        with mock.patch.object(Scheduler, "schedule", repeated):
            running = asyncio.gather(*map(core.events, tasks), return_exceptions=True)
            await measured.wait()
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running

    baton.run(measure)
    return 1e6 * statistics.median(seconds)


def main() -> None:
    flags = DEFAULT_MODEL, "--quantization=w8a8", f"--max-num-seqs={STREAMS}"
    for blocks in (256, 16_384):
        with InProcess(*flags, f"--num-gpu-blocks-override={blocks}") as baton:
            for waiting in (0, 10_000):
                micros = scheduling_time(baton, waiting)
                print(f"Scheduling with {blocks} blocks and {waiting} waiting: {micros:.0f} µs")
    with InProcess(*flags) as baton:
        gc.freeze()  # as a worker does
        for streams, generated in ((1, 48), (STREAMS, 6)):
            shares = [share_outside_kernels(baton, streams, generated) for _ in range(ROUNDS)]
            print(f"Outside the kernels at {streams} streams: {spread(shares, 1)}%")


if __name__ == "__main__":
    main()
