"""The hand-off between real workers, when all goes well and when it does not."""

import asyncio
import signal

import pytest

from tests.support.models import random_tokens
from tests.support.proxy import faulty_wire, ticket_for
from tests.support.servers import COMPLETIONS, GREEDY

FAILURES = "baton:kv_transfer_failures_total"
COMPUTED = "baton:prefill_computed_tokens_total"
RECEIVED = "baton:kv_received_tokens_total"


@pytest.fixture(scope="module")
def colocated(module_servers, tiny):
    return module_servers.start("serve", tiny)


@pytest.fixture(scope="module")
def split(module_servers, tiny):
    return module_servers.split(tiny, ["--block-size", 12], ["--block-size", 16])


@pytest.fixture(scope="module")
def impatient(module_servers, tiny):
    """A decode worker for the tests in which prefill does not answer."""
    return module_servers.worker(tiny, "kv_consumer", timeout_seconds=2)


class Growth:
    """How much a worker's counters grow within a block."""

    def __init__(self, worker):
        self._worker = worker

    async def _read(self):
        return {name: await self._worker.metric(name) for name in (FAILURES, COMPUTED, RECEIVED)}

    async def __aenter__(self):
        self._before, self._grown = await self._read(), {}
        return self._grown

    async def __aexit__(self, *exception):
        self._grown.update({k: v - self._before[k] for k, v in (await self._read()).items()})


@pytest.mark.parametrize("length", [1, 2, 11, 12, 13, 15, 16, 17, 1000, 5000])
async def test_decode_computes_one_prompt_token_and_answers_as_colocated(split, colocated, length):
    prompt = random_tokens(length)
    async with Growth(split.decode) as grown:
        assert await split.router.choices(prompt) == await colocated.choices(prompt)
    assert grown == {FAILURES: 0, COMPUTED: 1, RECEIVED: length - 1}
    await split.until_empty()


async def test_an_outside_proxy_can_drive_the_workers(split, colocated):
    prompt = random_tokens(100, "proxy")
    ticket = await ticket_for(split.prefill, prompt)
    assert await split.prefill.metric("baton:kv_leases") == 1
    async with Growth(split.decode) as grown:
        reply = await split.decode.complete(prompt, kv_transfer_params=ticket)
    assert reply["choices"] == await colocated.choices(prompt)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert grown[RECEIVED] == 99
    await split.until_empty()


async def test_the_lease_ends_at_once_when_decode_has_everything_cached(split):
    prompt = random_tokens(65, "cached")
    await split.router.complete(prompt)
    async with Growth(split.decode) as grown:
        reply = await split.router.complete(prompt)
    assert grown == {FAILURES: 0, COMPUTED: 1, RECEIVED: 0}
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    await split.until_empty()


async def test_n_samples_share_one_prefill(split, colocated):
    prompt, ask = random_tokens(200, "n"), {"n": 4, "temperature": 1, "seed": 3}
    async with Growth(split.prefill) as prefill, Growth(split.decode) as decode:
        choices = await split.router.choices(prompt, **ask)
    assert choices == await colocated.choices(prompt, **ask)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4
    assert (prefill[COMPUTED], decode[COMPUTED]) == (200, 4)
    await split.until_empty()


async def test_samples_that_fill_both_pools_need_no_lease_to_expire(servers, tiny, colocated):
    small = ["--num-gpu-blocks-override", 64]
    tight, ask = servers.split(tiny, small, small, lease_seconds=3600), {"n": 2, "max_tokens": 4}

    async def through_proxy(prompt, **ask):
        ticket = await ticket_for(tight.prefill, prompt)
        return await tight.decode.choices(prompt, kv_transfer_params=ticket, **ask)

    for route in (tight.router.choices, through_proxy):
        prompts = [random_tokens(400, (route.__name__, seed)) for seed in range(6)]
        async with Growth(tight.decode) as grown, asyncio.timeout(120):
            answers = await asyncio.gather(*(route(prompt, **ask) for prompt in prompts))
        assert answers == [await colocated.choices(prompt, **ask) for prompt in prompts]
        assert (grown[FAILURES], grown[RECEIVED]) == (0, 6 * 399)
        await tight.until_empty()


async def test_an_answer_may_end_at_its_first_token(split):
    prompt = random_tokens(30, "first")
    (first,) = await split.router.choices(prompt, max_tokens=1)
    assert (len(first["token_ids"]), first["finish_reason"]) == (1, "length")
    (stopped,) = await split.router.choices(prompt, max_tokens=1, stop=first["text"])
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    assert (stopped["token_ids"], stopped["logprobs"]) == (first["token_ids"], first["logprobs"])
    (ended,) = await split.router.choices(prompt, ignore_eos=False, logit_bias={"2": 100})
    assert (ended["token_ids"], ended["text"], ended["finish_reason"]) == ([2], "", "stop")
    assert ended["logprobs"]["token_logprobs"][0] < 0
    await split.until_empty()


async def assert_recomputed(decode, colocated, prompt, ticket, n=1):
    ask = {"n": n, "temperature": 1, "seed": 1}
    async with Growth(decode) as grown:
        choices = await decode.choices(prompt, kv_transfer_params=ticket, **ask)
    assert choices == await colocated.choices(prompt, **ask)
    assert (grown[FAILURES], grown[RECEIVED]) == (1, 0)
    assert grown[COMPUTED] >= len(prompt)
    await decode.until_empty()


@pytest.mark.parametrize("fault", ["corrupt", "cut", "stall"])
async def test_a_faulty_transfer_is_recomputed(split, impatient, colocated, fault):
    prompt = random_tokens(300, fault)
    async with faulty_wire(await ticket_for(split.prefill, prompt), fault) as (ticket, _):
        await assert_recomputed(impatient, colocated, prompt, ticket, n=2)
        await split.prefill.until_empty()


async def test_a_ticket_for_another_prompt_is_not_used(split, colocated):
    ticket = await ticket_for(split.prefill, random_tokens(50, "one"))
    await assert_recomputed(split.decode, colocated, random_tokens(50, "other"), ticket)
    await split.until_empty()


async def test_an_uncollected_lease_expires_and_is_recomputed(servers, tiny, split, colocated):
    prefill, prompt = (
        servers.worker(tiny, "kv_producer", lease_seconds=0.3),
        random_tokens(50, "late"),
    )
    ticket = await ticket_for(prefill, prompt)
    await prefill.until_empty()
    await assert_recomputed(split.decode, colocated, prompt, ticket)


async def test_the_prompt_of_a_dead_prefill_is_recomputed(servers, tiny, impatient, colocated):
    prefill, prompt = servers.worker(tiny, "kv_producer"), random_tokens(50, "dead")
    ticket = await ticket_for(prefill, prompt)
    prefill.process.send_signal(signal.SIGKILL)
    prefill.process.wait()
    await assert_recomputed(impatient, colocated, prompt, ticket)


async def test_a_busy_decode_keeps_the_lease_alive(servers, tiny):
    busy = servers.split(tiny, decode=["--max-num-seqs", 1], lease_seconds=4.5)
    endless = GREEDY | {"prompt": [100], "max_tokens": 100_000, "stream": True}
    async with busy.router.open(COMPLETIONS, endless) as stream:
        reading = asyncio.create_task(stream.read())  # An unread stream would give up its place.
        waiting = asyncio.create_task(busy.router.complete(random_tokens(100)))
        await busy.decode.until("vllm:num_requests_waiting", 1)
        await asyncio.sleep(5.5)
        assert await busy.prefill.metric("baton:kv_leases") == 1
        assert reading.cancel()
    await waiting
    assert (await busy.decode.metric(FAILURES), await busy.decode.metric(RECEIVED)) == (0, 99)


@pytest.mark.parametrize(
    ("seed", "flags", "named"),
    [
        (1, [], "weights"),
        (0, ["--quantization=w8a8"], "precision (float32-w8a8 against float32)"),
        (0, ["--kernels=torch"], "kernels (torch"),
    ],
)
async def test_the_kv_cache_of_an_unlike_worker_is_not_used(
    servers, tiny_of, split, colocated, seed, flags, named
):
    prefill = servers.worker(tiny_of("granitemoe", seed), "kv_producer", *flags)
    prompt = random_tokens(20, named)
    await assert_recomputed(split.decode, colocated, prompt, await ticket_for(prefill, prompt))
    assert f"differ in {named}" in split.decode.log
    await prefill.until_empty()


async def test_a_worker_without_the_role_says_so(split, colocated):
    body = {"prompt": [5], "kv_transfer_params": {"do_remote_decode": True}}
    for worker in (split.decode, colocated):
        status, reply = await worker.call(COMPLETIONS, body)
        assert status == 400
        assert "kv_producer" in reply["error"]["message"]


async def test_disconnect_during_transfer_frees_both_pools(split):
    prompt = random_tokens(3000, "leave")
    async with faulty_wire(await ticket_for(split.prefill, prompt), "stall") as (ticket, struck):
        async with Growth(split.decode) as grown:
            request = asyncio.create_task(split.decode.complete(prompt, kv_transfer_params=ticket))
            await struck.wait()
            assert await split.decode.metric("vllm:kv_cache_usage_perc") > 0
            request.cancel()
            await split.until_empty()
        assert grown == {FAILURES: 0, COMPUTED: 0, RECEIVED: 0}
