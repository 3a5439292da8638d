"""Which workers get a request."""

import asyncio

import pytest

from baton.router import affinity
from tests.support.models import random_tokens
from tests.support.servers import CHAT, COMPLETIONS, GREEDY, Client

COMPUTED = "baton:prefill_computed_tokens_total"
RECEIVED = "baton:kv_received_tokens_total"


@pytest.fixture(scope="module")
def fleet(module_servers, tiny):
    return module_servers.start("up", tiny, "--prefill", 2, "--decode", 2, "--split-threshold", 50)


async def counts(fleet, name=COMPUTED):
    """Of the two prefill workers, then of the two decode workers."""
    return [await Client(worker["url"]).metric(name) for worker in fleet.workers()]


async def growth(fleet, request, name=COMPUTED):
    before = await counts(fleet, name)
    await request
    return [now - then for now, then in zip(await counts(fleet, name), before, strict=True)]


async def test_a_conversation_stays_where_it_is_cached_and_new_ones_spread(fleet):
    openings = [random_tokens(320, seed) for seed in range(4)]
    first = [await growth(fleet, fleet.complete(prompt, max_tokens=1)) for prompt in openings]
    assert [sum(column) for column in zip(*first, strict=True)] == [640, 640, 2, 2]
    for number in (3, 1, 0, 2):
        prompt = openings[number] + random_tokens(100, number)
        grown = await growth(fleet, fleet.complete(prompt, max_tokens=1))
        assert grown == [{320: 100}.get(tokens, tokens) for tokens in first[number]]


async def test_chats_are_placed_by_their_messages(fleet):
    messages = [{"role": "user", "content": "one two " * 200}]
    await fleet.ok(CHAT, {"messages": messages, "max_tokens": 1})
    for _ in range(2):
        messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "So?"}]
        reply = await fleet.ok(CHAT, {"messages": messages, "max_tokens": 1})
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 400


async def test_a_popular_prefix_does_not_crowd_one_worker(fleet):
    body = GREEDY | {"prompt": random_tokens(500, "popular"), "max_tokens": 100_000}
    requests = [asyncio.create_task(fleet.call(COMPLETIONS, body)) for _ in range(16)]
    while sum(loads := [w["requests"] for w in (await fleet.ok("/workers"))[2:]]) < 16:
        await asyncio.sleep(0.02)
    for request in requests:
        request.cancel()
    assert max(loads) - min(loads) <= 2
    await fleet.until_empty()


async def test_a_short_or_mostly_cached_prompt_skips_prefill(fleet):
    async def computed(prompt, **fields):
        grown = await growth(fleet, fleet.complete(prompt, max_tokens=1, **fields))
        return sum(grown[:2]), sum(grown[2:])

    opening = random_tokens(160, "skip")
    assert await computed(random_tokens(49)) == (0, 49)
    assert await computed(random_tokens(50)) == (50, 1)
    assert await computed(opening) == (160, 1)
    assert await computed([*opening, 7, 8, 9]) == (0, 3)
    assert await computed([*opening, 7, 8, 9], cache_salt="another tenant") == (163, 1)


async def test_kv_moves_while_prefill_is_still_computing(fleet):
    received, computed = await fleet.metric(RECEIVED), await fleet.metric(COMPUTED)
    request = asyncio.create_task(fleet.complete(random_tokens(100_000)))
    while await fleet.metric(RECEIVED) < received + 1024:
        await asyncio.sleep(0.02)
    assert await fleet.metric(COMPUTED) < computed + 100_000
    request.cancel()
    await fleet.until_empty()


async def test_round_robin_ignores_the_cache(servers, fleet):
    ports = [Client(worker["url"]) for worker in fleet.workers()]
    router = servers.router(ports[0], *ports[2:], flags=["--policy", "round_robin"])
    prompt = random_tokens(200, "turns")
    for decoder in (2, 3):
        assert (await growth(fleet, router.complete(prompt), RECEIVED))[decoder] == 199


def test_what_the_router_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr(affinity, "REMEMBERED", 100)
    old, new = (affinity.Prefixes(letter * 5000) for letter in (b"a", b"b"))
    seen = affinity.SeenPrefixes()
    seen.add(old)
    assert (seen.share_of(old) > 0.9, seen.share_of(new)) == (True, 0)
    seen.add(huge := affinity.Prefixes(b"c" * (8 << 20)))
    assert (len(huge.lengths) < 200, seen.share_of(old)) == (True, 0)
