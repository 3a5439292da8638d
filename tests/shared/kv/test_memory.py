"""The memory of a burst goes back to the system, on every rank."""

import os
from unittest import mock

import psutil
import pytest

from baton.shared.engine.trimmer import Trimmer
from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.processes import children_of
from tests.support.servers import wait_for

IDLE_BLOCKS = 64


def pool_bytes(process):
    """Returns what is resident of the large mappings that reserve no memory, as a KV pool's do."""
    total = size = resident = 0
    with open(f"/proc/{process.pid}/smaps") as lines:
        for name, *fields in map(str.split, lines):
            if name == "Size:":
                size = int(fields[0]) << 10
            elif name == "Rss:":
                resident = int(fields[0]) << 10
            elif name == "VmFlags:" and "nr" in fields and "wr" in fields and size > 1 << 30:
                total += resident
    return total


async def wake(core):
    core.engine.wake()


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow)],
    ids=["one rank", "two ranks"],
)
def test_the_latest_prompts_stay_cached_and_the_rest_is_given_back(tiny, monkeypatch, options):
    monkeypatch.setattr("baton.shared.engine.trimmer.PERIOD_SECONDS", 0.3)
    others = set(children_of(os.getpid()))
    with LocalLLM(tiny, **options) as llm:
        ranks = [psutil.Process(), *set(children_of(os.getpid())) - others]
        pool = llm.engine.schedulers[0].pool
        pool.idle_limit = IDLE_BLOCKS
        prompts = [random_tokens(257, seed) for seed in range(64)]
        with mock.patch.object(Trimmer, "due", return_value=[]):  # until the peak is measured
            answers = llm.answers([(prompt, greedy(40)) for prompt in prompts])
            during, burst = list(map(pool_bytes, ranks)), pool.extent
        llm.on_its_loop(wake)
        assert pool.occupied == IDLE_BLOCKS < burst / 10
        block_bytes = 16 * llm.engine.executor.driver.store.token_bytes
        for rank, before in zip(ranks, during, strict=True):
            returned = 0.9 * (burst - IDLE_BLOCKS) * block_bytes
            wait_for(lambda: pool_bytes(rank) <= before - returned, 30)  # noqa: B023
        wait_for(lambda: pool.extent == IDLE_BLOCKS, 30)
        hits = llm.metric("vllm:prefix_cache_hits_total")
        assert llm.answer(prompts[-1], greedy(40)) == answers[-1]
        assert llm.metric("vllm:prefix_cache_hits_total") - hits == 256
