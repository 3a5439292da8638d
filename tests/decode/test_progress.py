"""No pool waits for a lease that waits for it. No lease can expire in these simulations."""

import asyncio
import random
import threading
from collections import Counter

import pytest

from baton.shared.engine import trimmer
from baton.shared.kv import entries, recurrent
from baton.shared.kv.pool import BlockHashes
from baton.shared.kv.sizing import FEWEST_STATES
from baton.shared.kv.windowed import Window
from baton.shared.options import DiskOptions, StepLimits
from tests.support.simulation import WINDOWED, ToyWorker, toy_answers, toy_task, until

FAILURES, RECEIVED = "baton:kv_transfer_failures_total", "baton:kv_received_tokens_total"
PREEMPTIONS, LOADED = "vllm:num_preemptions_total", "baton:disk_cache_loaded_tokens_total"


def random_worker(rng, memory, disk):
    block_size = rng.choice([1, 3, 4, 16])
    blocks = rng.randint(64, 128) // block_size + 1
    limits = StepLimits(rng.choice([8, 32, 512]), rng.choice([1, 4, 128]), rng.choice([None, 1]))
    idle_limit = rng.choice([0, blocks // 4, blocks])
    states = 0
    if memory == "recurrent":
        states = rng.choice([FEWEST_STATES, 7, 100])
    elif memory == "windowed":
        states = rng.choice([2, 3, 20]) * (Window(WINDOWED.window).most_blocks(block_size) + 1)
    replicas = rng.choice([1, 1, 2])
    return ToyWorker(
        blocks, block_size, idle_limit, replicas, limits, states, memory == "windowed", disk
    )


def random_task(rng):
    """A sample may need nearly all of the smallest pool. Many prompts begin alike."""
    lengths = [rng.choice([1, 9, 30, 50]) + rng.randrange(3) for _ in range(rng.choice([1, 1, 4]))]
    prompts = [
        [rng.choice([5, 6])] * (n // 2) + rng.choices(range(99), k=n - n // 2) for n in lengths
    ]
    samples = rng.choice([1, 2, 2, 5, 128 if len(prompts) == 1 and rng.random() < 0.3 else 3])
    max_tokens = rng.randint(1, 2 if samples == 128 else 12)
    return toy_task(prompts, samples, max_tokens, priority=rng.choice([0, 0, 0, 1, -1]))


async def client(rng, task, route, prefill, decode):
    """Some clients leave: after some tokens, or wherever the request is after some time."""
    me, leaves = asyncio.current_task(), rng.random()
    countdown = iter(range(rng.randrange(10), -1, -1))
    await asyncio.sleep(rng.random() * 0.01)
    if leaves < 0.12:
        asyncio.get_running_loop().call_later(rng.random() * 0.02, me.cancel)

    def on_token():
        if leaves > 0.88 and next(countdown, None) == 0:
            me.cancel()

    if route == "alone":
        answers = await decode.answer(task, None, on_token)
    else:
        async with getattr(prefill, f"tickets_for_{route}")(task) as tickets:
            answers = await decode.answer(task, tickets, on_token)
    assert answers == toy_answers(task)


async def simulate(seed, routes, both_ways, memory=None, disk=None):
    rng = random.Random(seed)
    async with random_worker(rng, memory, disk) as one, random_worker(rng, memory, disk) as other:
        clients = []
        for _ in range(8):
            pair = rng.choices([one, other], k=2) if both_ways else (one, other)
            own = random.Random(rng.random())
            clients.append(
                asyncio.create_task(client(own, random_task(rng), rng.choice(routes), *pair))
            )
        ended, stuck = await asyncio.wait(clients, timeout=60)
        assert not stuck, f"seed {seed}"
        for each in ended:
            assert each.cancelled() or each.result() is None
        await until(lambda: one.empty and other.empty)
        counts = {
            n: one.metric(n) + other.metric(n) for n in (FAILURES, RECEIVED, PREEMPTIONS, LOADED)
        }
        moves = one.executor.moves + other.executor.moves
        return Counter(counts, left=sum(each.cancelled() for each in ended), moves=moves)


TRAFFIC = {
    "router": (["router"], False),
    "proxy": (["proxy"], False),
    "everything": (["router", "proxy", "alone"], True),
    "recurrent": (["router", "proxy", "alone"], True, "recurrent"),
    "windowed": (["router", "proxy", "alone"], True, "windowed"),
}


@pytest.mark.parametrize("traffic", TRAFFIC)
@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(5), id="few"),
        pytest.param(range(5, 15), id="more", marks=pytest.mark.slow),
        pytest.param(range(15, 35), id="many", marks=pytest.mark.exhaustive),
    ],
)
async def test_random_traffic_on_small_pools_always_ends(monkeypatch, caplog, traffic, seeds):
    # With no period at all, the event loop would spin and keep the GIL from the steps' threads.
    monkeypatch.setattr(trimmer, "PERIOD_SECONDS", 0.001)
    monkeypatch.setattr(recurrent, "SAVE_EVERY", 8)
    met = Counter()
    for seed in seeds:
        met += await simulate(seed, *TRAFFIC[traffic])
    assert all(met[case] for case in (RECEIVED, PREEMPTIONS, "left", "moves")), met
    assert ("A lease ends early" in caplog.text) == (traffic != "router")


@pytest.mark.parametrize("memory", [None, "recurrent", "windowed"])
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.exhaustive)], ids=str
)
async def test_random_traffic_over_a_small_disk(monkeypatch, tmp_path, memory, seeds):
    monkeypatch.setattr(entries, "CHUNK_TOKENS", 16)
    disk, met = DiskOptions(tmp_path, size=8000), Counter()
    for seed in sorted([*seeds] * 2):
        met += await simulate(seed, ["router", "proxy", "alone"], True, memory, disk)
    assert met[LOADED] and met[RECEIVED]


async def through(route, prefill, decode, task):
    async with getattr(prefill, f"tickets_for_{route}")(task) as tickets:
        assert await decode.answer(task, tickets) == toy_answers(task)


@pytest.mark.parametrize("route", ["router", "proxy"])
@pytest.mark.parametrize("idle_limit", [0, 64])
async def test_every_prompt_with_two_samples_is_handed_off(route, idle_limit):
    tasks = [toy_task([[number] * 400], samples=2, max_tokens=16) for number in range(6)]
    async with ToyWorker(64, 16, idle_limit) as prefill, ToyWorker(64, 16, idle_limit) as decode:
        async with asyncio.timeout(60):
            await asyncio.gather(*(through(route, prefill, decode, task) for task in tasks))
        assert (decode.metric(RECEIVED), decode.metric(FAILURES)) == (6 * 399, 0)


async def test_leases_whose_tickets_are_about_to_go_out_survive_a_full_pool():
    """The first step computes two prompts, and the third stalls before those are answered."""
    tasks, limits = [toy_task([[number] * 400]) for number in range(3)], StepLimits(tokens=1024)
    async with ToyWorker(64, 16, limits=limits) as prefill, ToyWorker(64, 16) as decode:
        await asyncio.gather(*(through("proxy", prefill, decode, task) for task in tasks))
        assert (decode.metric(RECEIVED), decode.metric(FAILURES)) == (3 * 399, 0)


async def test_a_lease_waits_for_the_blocks_of_a_read_whose_client_has_left():
    async with ToyWorker(64, 16, replicas=2) as prefill, ToyWorker(64, 16) as decode:
        kv, scheduler, go = prefill.engine.kv, prefill.engine.schedulers[0], threading.Event()
        kv._thread.submit(go.wait, 60)
        table = scheduler.pool.reserve(BlockHashes([], ""), 1000)
        reading = asyncio.create_task(kv.read(table, 0, 1000))
        await asyncio.sleep(0)
        table.release()
        asking = asyncio.create_task(through("router", prefill, decode, toy_task([[5] * 400])))
        await until(lambda: scheduler.lacks_blocks or asking.done())
        go.set()
        await asyncio.gather(reading, asking)
        assert (decode.metric(RECEIVED), decode.metric(FAILURES)) == (399, 0)


async def test_decode_computes_what_a_proxys_batch_cannot_keep_at_prefill():
    task = toy_task([[number] * 400 for number in range(5)])
    async with ToyWorker(64, 16) as prefill, ToyWorker(64, 16) as decode:
        await asyncio.wait_for(through("proxy", prefill, decode, task), 60)
        assert (decode.metric(RECEIVED), decode.metric(FAILURES)) == (2 * 399, 3)


@pytest.mark.parametrize("route", ["router", "proxy"])
async def test_two_full_workers_that_prefill_for_each_other_both_answer(route):
    tasks = [toy_task([[number] * 600]) for number in range(2)]
    async with ToyWorker(64, 16) as one, ToyWorker(64, 16) as other:
        async with asyncio.timeout(60):
            await asyncio.gather(
                through(route, one, other, tasks[0]), through(route, other, one, tasks[1])
            )


async def test_a_proxy_that_leaves_before_its_tickets_frees_their_blocks():
    task = toy_task([[5] * 10, [6] * 50_000])
    async with ToyWorker(4096, 16, limits=StepLimits(tokens=16)) as prefill:
        asking = asyncio.create_task(prefill.tickets_for_proxy(task).__aenter__())
        await until(prefill.producer.has_leases)
        assert asking.cancel()
        await until(lambda: prefill.empty)
