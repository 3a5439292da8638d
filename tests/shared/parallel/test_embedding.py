"""An engine of several ranks whose leader runs inside somebody else's process."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from baton.runtime import rank
from baton.runtime.policy import policy
from baton.shared.engine import startup
from baton.shared.engine.engine import Engine
from baton.shared.engine.metrics import Metrics
from baton.shared.engine.plan import ScheduledSequence, StepPlan
from baton.shared.engine.tokens import SharedPrompt, Tokens
from baton.shared.errors import SetupError
from baton.shared.kv.pool import BlockHashes
from baton.shared.models.loader import ModelPlan
from baton.shared.ops.batch import Batch
from baton.shared.options import Balancing, CacheOptions, ModelOptions, ParallelOptions, StepLimits
from baton.shared.parallel import heartbeat
from baton.shared.parallel.followers import Followers
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.parallel.launchers import LocalProcesses
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from baton.shared.protocol.sampling import Sampling
from tests.support.processes import has_ended, sockets_and_memory_files, thread_ids
from tests.support.servers import wait_for


class Launcher(LocalProcesses):
    """Unless it `kills`, it cannot end its ranks, like torchrun's."""

    def __init__(self, kills=True):
        super().__init__(rank.__name__, 2)
        self.kills = kills

    @property
    def follower(self):
        return psutil.Process(self._processes[0].pid)

    def close(self):
        if self.kills:
            super().close()


def freeze(process):
    """Until the signal has taken effect, one of the rank's threads could still answer."""
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)


def start(model, launcher, shared_memory=True, balancing=None):
    options, layout, cache = ModelOptions(model, threads=2), ParallelLayout(tp=2), CacheOptions()
    parallel = ParallelOptions(layout, balancing=balancing, shared_memory=shared_memory)
    executor = startup.lead(
        ModelPlan(options, RankInfo(layout)),
        startup.RankOptions(options, parallel, None, 64),
        cache,
        policy(),
        Followers(launcher, 2),
    )
    return Engine(executor, cache, StepLimits(64), Metrics("test"))


def step(engine):
    plan = StepPlan(Batch(16))
    tokens = Tokens(SharedPrompt([5, 6, 7]))
    plan.add(ScheduledSequence(tokens, 0, 3, [], [0], 16, Sampling(1, temperature=0), 0, 3))
    return engine.executor.run([plan])[0]


@contextlib.contextmanager
def nothing_left_behind():
    threads, files = thread_ids(), sockets_and_memory_files()
    children = set(psutil.Process().children())
    yield
    wait_for(lambda: thread_ids() <= threads, 10)
    assert sockets_and_memory_files() <= files
    assert set(psutil.Process().children()) <= children


def test_two_engines_coexist_with_the_hosts_process_group_and_leave_nothing(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    try:
        with nothing_left_behind():
            balancing = Balancing(interval=1, background=True)
            first, second = (start(tiny, Launcher(), shared, balancing) for shared in (True, False))
            expected = step(first)
            assert [step(each) for each in (first, second) * 3] == [expected] * 6
            first.close()
            assert step(second) == expected
            second.close()
        assert "GLOO_SOCKET_IFNAME" not in os.environ
        dist.barrier()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("shared_memory", [True, False])
async def test_waits_for_a_frozen_rank_raise_and_the_engine_closes(
    tiny, monkeypatch, shared_memory
):
    with nothing_left_behind(), ThreadPoolExecutor(1) as thread:
        engine, told = start(tiny, launcher := Launcher(kills=False), shared_memory), []
        try:
            engine.on_failure.add(told.append)
            monkeypatch.setattr(heartbeat, "SILENT_SECONDS", 2)
            freeze(launcher.follower)
            table = engine.schedulers[0].pool.reserve(BlockHashes([], ""), 16)
            stepping = asyncio.wrap_future(thread.submit(step, engine))
            waits = stepping, engine.kv.read(table, 0, 16), engine.run()
            errors = await asyncio.wait_for(asyncio.gather(*waits, return_exceptions=True), 20)
            assert [type(error) for error in errors] == [RankLostError] * 3
            assert told == [engine.failure]
            assert "Rank 1 has been silent" in str(engine.failure)
            engine.close()
            assert not has_ended(launcher.follower)
        finally:
            LocalProcesses.close(launcher)


@pytest.mark.parametrize("stage", ["load", "connect"])
def test_a_rank_lost_during_start_up_is_a_setup_error(tiny, monkeypatch, stage):
    launcher, original = Launcher(), getattr(startup.RankSetup, stage)

    def lose_the_follower(*arguments):
        launcher.follower.kill()
        return original(*arguments)

    def hold_the_follower(model, identity=startup._identity):
        """Otherwise it may begin gloo's handshake, from which no thread can be called back."""
        freeze(launcher.follower)
        return identity(model)

    monkeypatch.setattr(startup.RankSetup, stage, lose_the_follower)
    monkeypatch.setattr(startup, "_identity", hold_the_follower)
    with nothing_left_behind(), pytest.raises(SetupError, match="Rank 1 has ended"):
        start(tiny, launcher, shared_memory=False)


async def test_any_error_in_a_step_fails_the_engine(tiny, monkeypatch):
    plan, cache, told = ModelPlan(ModelOptions(tiny)), CacheOptions(), []
    executor = startup.start_alone(plan, cache, 64, policy())
    with contextlib.closing(Engine(executor, cache, StepLimits(64), Metrics("test"))) as engine:
        engine.on_failure.add(told.append)
        monkeypatch.setattr(engine.schedulers[0], "schedule", lambda passes: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await engine.run()
    assert told == [engine.failure]
    assert "ZeroDivisionError" in str(engine.failure)
