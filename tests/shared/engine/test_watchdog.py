"""A step that hangs is noticed, and one that is merely long is left alone."""

import asyncio
import contextlib
import hashlib
import sys
import threading
import time

import psutil
import pytest

from baton.shared.engine.plan import StepPlan
from baton.shared.engine.step_thread import StepThread
from baton.shared.engine.watchdog import StepHungError, Watchdog
from baton.shared.ops.batch import Batch
from tests.support.models import random_tokens
from tests.support.servers import COMPLETIONS, wait_for

TIMEOUT = 0.1


class Steps:
    """Runs functions as watched steps. `over` ends those that would go on for ever."""

    def __init__(self, alone):
        self.thread, self.over, self.naps = StepThread(), threading.Event(), []
        self._watchdog = Watchdog(self.thread.thread, TIMEOUT, alone, lambda: self.naps.append(1))

    async def run(self, work, tokens=1):
        batch = Batch(block_size=tokens)
        batch.add([0] * tokens, 0, [0], 1)
        return await self._watchdog.guard(self.thread.run(work), [StepPlan(batch)])

    def compute(self, seconds):
        end, data = time.thread_time() + seconds, bytes(1 << 22)
        while time.thread_time() < end and not self.over.is_set():
            hashlib.md5(data)  # Like a kernel, it releases the GIL.
        return "done"


@contextlib.asynccontextmanager
async def watched(alone=True):
    steps = Steps(alone)
    try:
        yield steps
    finally:
        steps.over.set()
        steps.thread.close()


async def test_a_step_that_sleeps_hangs_and_gives_up_its_cores(caplog):
    async with watched() as steps:
        with pytest.raises(StepHungError, match="computed nothing"):
            await steps.run(steps.over.wait, tokens=512)
    assert steps.naps
    assert "in wait" in caplog.text  # where the thread is
    await asyncio.sleep(0)  # The late result is dropped without complaint.
    assert len(caplog.records) == 1


async def test_a_step_that_spins_hangs_but_a_large_one_may_take_as_long():
    async with watched() as steps:
        await steps.run(lambda: steps.compute(0.01))
        assert await steps.run(lambda: steps.compute(8 * TIMEOUT), tokens=512) == "done"
        with pytest.raises(StepHungError, match="far longer than its tokens need"):
            await steps.run(lambda: steps.compute(60))


async def test_a_step_that_polls_for_ever_hangs():
    def poll():
        while not steps.over.wait(0.001):
            pass

    async with watched() as steps:
        await steps.run(lambda: None, tokens=512)
        with pytest.raises(StepHungError):
            await steps.run(poll)


async def test_a_rank_may_sleep_while_others_compute_but_not_for_ever():
    async with watched(alone=False) as steps:
        await steps.run(lambda: time.sleep(3 * TIMEOUT), tokens=512)
        with pytest.raises(StepHungError, match="far longer"):
            await steps.run(steps.over.wait)


async def test_time_in_which_the_whole_process_stood_still_does_not_count():
    async with watched() as steps:
        step = asyncio.create_task(steps.run(steps.over.wait))
        await asyncio.sleep(0)
        time.sleep(3 * TIMEOUT)
        await asyncio.sleep(TIMEOUT / 10)
        steps.over.set()
        assert await step


HANGING = """
import threading
from baton.cli import worker
from baton.cli.main import main
from baton.shared.engine.executor import Executor

run = Executor.run
def hang_at_token_666(executor, plans):
    if 666 in plans[0].batch.tokens:
        threading.Event().wait()
    return run(executor, plans)
Executor.run = hang_at_token_666
worker.GRACE_SECONDS = 3
main()
"""


@pytest.mark.slow
async def test_a_real_step_may_take_many_timeouts(servers, tiny):
    flags = "--hang-timeout", 1, "--threads", 1, "--max-num-batched-tokens", 100_000
    worker = servers.start("serve", tiny, *flags)
    await worker.complete([5])
    process = psutil.Process(worker.process.pid)
    before, length = process.cpu_times().user, 5000
    while process.cpu_times().user - before < 3:
        before, length = process.cpu_times().user, length * 3 // 2
        await worker.complete(random_tokens(length), max_tokens=1)
    await worker.ok("/health")


@pytest.mark.slow
async def test_a_worker_whose_step_hangs_tells_everybody_and_exits(servers, tiny):
    program = [sys.executable, "-c", HANGING]
    worker = servers.start("serve", tiny, "--hang-timeout", 1, program=program)
    router = servers.start("router", "--decoder-ports", worker.port)
    wait_for(lambda: router.workers()[0]["healthy"])
    await router.complete([5])
    routed = asyncio.create_task(router.call(COMPLETIONS, {"prompt": [666]}))
    await worker.until("vllm:prefix_cache_queries_total", 2)  # The second prompt is admitted.
    direct, health = await worker.call(COMPLETIONS, {"prompt": [5]}), await worker.call("/health")
    for status, reply in (direct, health):
        assert (status, "A step hangs" in reply["error"]["message"]) == (503, True)
    assert (await routed)[0] == 503
    assert worker.process.wait(30) == 1
    assert "in hang_at_token_666" in worker.log
    assert "A step hangs" in router.log
    assert (await router.call("/health"))[0] == 503
