"""The KV socket of a real prefill worker."""

import asyncio

import pytest

from baton.shared.kv import transport, wire
from tests.support.models import random_tokens
from tests.support.proxy import ticket_for


@pytest.fixture(scope="module")
def prefill(module_servers, tiny):
    return module_servers.worker(tiny, "kv_producer", "--num-gpu-blocks-override", 8)


async def ask(ticket, frames):
    with transport.connect(ticket["remote_host"], ticket["remote_port"], 1) as socket:
        await socket.send_multipart(frames)
        return wire.decode(await asyncio.wait_for(socket.recv_multipart(), 10))


async def test_only_a_leased_range_is_served_and_its_blocks_are_not_reused(prefill):
    ticket = await ticket_for(prefill, random_tokens(40))
    lease = ticket["lease"]
    chunk, payload = await ask(ticket, wire.encode(wire.Pull(lease, 0, 40)))
    assert chunk == wire.Chunk(0, 40)

    wrong = [wire.Pull("0" * 32, 0, 1), wire.Pull(lease, 0, 41), wire.Pull(lease, 5, 5), chunk]
    for frames in [*map(wire.encode, wrong), [b"noise"], [b"", b"", b""]]:
        refusal, nothing = await ask(ticket, frames)
        assert isinstance(refusal, wire.Refusal)
        assert not nothing

    for seed in range(3):  # These take every other block of the pool.
        await prefill.complete(random_tokens(70, seed), max_tokens=2)
    assert (await ask(ticket, wire.encode(wire.Pull(lease, 0, 40))))[1] == payload

    needs_all = asyncio.create_task(prefill.complete(random_tokens(120), max_tokens=2))
    await prefill.until("vllm:num_requests_waiting", 1)
    with transport.connect(ticket["remote_host"], ticket["remote_port"], 1) as socket:
        await socket.send_multipart(wire.encode(wire.Release(lease)))
        await asyncio.wait_for(needs_all, 10)
    await prefill.until_empty()
