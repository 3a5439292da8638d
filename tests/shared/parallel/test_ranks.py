"""The life of a worker of several ranks."""

import asyncio
import random
import signal
from unittest import mock

import aiohttp
import psutil
import pytest

from baton.shared.engine import lockstep
from baton.shared.errors import SetupError
from baton.shared.kv.pool import BlockHashes, BlockTable
from baton.shared.parallel.heartbeat import SILENT_SECONDS
from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.oracle import assert_greedy, load_oracle
from tests.support.processes import children_of, has_ended, ranks_of
from tests.support.servers import COMPLETIONS, GREEDY, SCRIPT, wait_for

ENDLESS = GREEDY | {"prompt": [5, 6, 7], "max_tokens": 100_000}
PROMPTLY = SILENT_SECONDS - 3  # A rank that has ended is noticed sooner than a silent one.


@pytest.fixture(scope="module")
def worker(module_servers, tiny):
    return module_servers.start("serve", tiny, "-tp", 2, "-dp", 2, "-ep", "--enable-eplb")


async def test_with_no_work_no_rank_uses_the_processor(worker):
    def seconds():
        return sum(sum(rank.cpu_times()[:2]) for rank in ranks_of(worker))

    await worker.complete([5, 6, 7])
    before = seconds()
    await asyncio.sleep(2)
    assert seconds() - before < 0.2  # One spinning rank would take 2.


def test_ranks_listen_on_loopback_alone(worker):
    sockets = [each for rank in ranks_of(worker) for each in rank.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


async def test_a_prompt_goes_to_the_replica_that_has_it_cached(worker):
    prompts = [random_tokens(400, seed) for seed in range(4)]
    await asyncio.gather(*(worker.complete(prompt, max_tokens=50) for prompt in prompts))
    for prompt in prompts:
        usage = (await worker.complete(prompt, max_tokens=1))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 384


async def test_every_sampling_parameter_reaches_the_other_ranks(worker, servers, tiny):
    ask = {"n": 4, "temperature": 0.9, "seed": -3, "min_p": 0.01, "logit_bias": {"7": 9}}
    ask |= {"presence_penalty": 1, "min_tokens": 3, "stop_token_ids": [7], "stop": ["é"]}
    single = servers.start("serve", tiny)
    assert await worker.choices([5, 6], **ask) == await single.choices([5, 6], **ask)


def test_blocks_stay_held_until_the_ranks_have_finished_with_them(tiny):
    async def check(core):
        kv, pool = core.engine.kv, core.engine.schedulers[0].pool
        table = pool.reserve(BlockHashes([], ""), 40)
        data = bytearray(random.Random(0).randbytes(20 * kv.row_bytes()))
        follower = children_of()[-1]
        follower.suspend()
        wait_for(lambda: follower.status() == psutil.STATUS_STOPPED)
        writing = asyncio.create_task(kv.write(table, 0, 20, memoryview(data)))
        await asyncio.sleep(0.1)
        writing.cancel()  # The client leaves.
        blocks = table.blocks[:2]
        table.release()
        await asyncio.sleep(0.1)
        assert pool.available == pool.num_blocks - 2
        follower.resume()
        table = BlockTable(pool, blocks)
        assert await kv.read(table, 0, 20) == data
        table.release()
        assert pool.usage == 0

    with LocalLLM(tiny, tensor_parallel_size=2) as llm:
        llm.on_its_loop(check)


def test_closing_ends_an_update_without_waiting_for_a_lost_rank(tiny):
    with LocalLLM(tiny, tensor_parallel_size=2) as llm:
        staging = llm._background.core.control._staging
        staging.interrupt()
        with (
            mock.patch("baton.shared.parallel.heartbeat.wait") as wait_for_a_loss,
            pytest.raises(SetupError, match="The engine is closing"),
        ):
            staging.stage(tiny)
        wait_for_a_loss.assert_not_called()


def test_the_exchange_is_chosen_from_all_ranks_and_all_their_tokens(tiny, monkeypatch):
    asked, choose = [], lockstep.choose_exchange
    monkeypatch.setattr(lockstep, "choose_exchange", lambda *a: asked.append(a) or choose(*a))
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    with LocalLLM(tiny, **layout, max_num_batched_tokens=2000) as llm:
        # Were each replica to choose from its own tokens, they would differ, and hang.
        llm.answers([(random_tokens(length), greedy(2)) for length in (3, 1500)])
    assert asked == [(4, 1503), (4, 2)]
    assert choose(4, 3) == choose(2, 1503) != choose(4, 1500)


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ([], signal.SIGKILL),
        (["--disable-custom-all-reduce"], signal.SIGKILL),
        pytest.param([], signal.SIGSTOP, marks=[pytest.mark.slow, pytest.mark.layouts]),
    ],
)
async def test_a_lost_rank_fails_requests_and_health_and_ends_the_worker(
    servers, tiny, flags, fault
):
    worker = servers.start("serve", tiny, "-dp", 3, *flags)
    ranks = ranks_of(worker)
    request = asyncio.create_task(worker.call(COMPLETIONS, ENDLESS))
    await worker.until("vllm:num_requests_running", 1)
    ranks[1].send_signal(fault)
    status, answer = await asyncio.wait_for(request, PROMPTLY if fault == signal.SIGKILL else 60)
    assert (status, "Rank 1" in answer["error"]["message"]) == (503, True)
    try:
        assert (await worker.call("/health"))[0] == 503
    except aiohttp.ClientError:
        assert worker.process.wait(PROMPTLY)
    assert worker.process.wait(PROMPTLY) == 1
    assert all(map(has_ended, ranks))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
async def test_no_rank_outlives_its_leader(servers, tiny, ending):
    worker = servers.start("serve", tiny, "-tp", 2)
    ranks = ranks_of(worker)
    async with worker.open(COMPLETIONS, ENDLESS | {"stream": True}):
        worker.process.send_signal(ending)
        assert worker.process.wait(PROMPTLY) == (0 if ending == signal.SIGINT else -ending)
    wait_for(lambda: all(map(has_ended, ranks)), PROMPTLY)


def test_a_rank_that_dies_during_start_up_ends_the_launch(servers, tiny):
    worker = servers.start("serve", tiny, "-tp", 2, program=SCRIPT)  # A fork is ready too soon.
    wait_for(lambda: "Starting" in worker.log)
    (rank,) = wait_for(lambda: children_of(worker.process.pid))
    rank.kill()
    assert worker.process.wait(60) == 1
    assert "Rank 1" in worker.log.splitlines()[-1]


async def test_the_torch_back_end_on_several_ranks_equals_transformers(servers, tiny_of):
    model, prompt = tiny_of("deepseek_v32"), random_tokens(70)
    flags = "--kernels torch -tp 2 -dp 2 -ep --additional-config.expert_tensor_parallel_size=2"
    flags += " --speculative-config.method=mtp --enable-eplb --eplb-config.step_interval=2"
    worker = servers.start("serve", model, *flags.split(), "--max-num-batched-tokens", 33)
    (choice,) = await worker.choices(prompt)
    assert_greedy(
        load_oracle(model), prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]
    )
    assert await worker.metric("baton:expert_rebalances_total") > 0
