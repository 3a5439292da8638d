"""The router and the state of its workers."""

import asyncio
import json
import signal
import socket

from tests.support.models import random_tokens
from tests.support.servers import COMPLETIONS, GREEDY, wait_for

PROMPT = random_tokens(50)


async def test_a_client_cannot_send_a_worker_to_an_address(servers, tiny):
    split = servers.split(tiny)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        ticket = {"do_remote_prefill": True, "lease": "0" * 32, "remote_host": "127.0.0.1"}
        ticket["remote_port"] = trap.getsockname()[1]
        expected = await split.router.choices(PROMPT)
        assert await split.router.choices(PROMPT, kv_transfer_params=ticket) == expected
        split.prefill.process.kill()
        assert await split.router.choices(PROMPT, kv_transfer_params=ticket) == expected
    assert await split.decode.metric("baton:kv_transfer_failures_total") == 0


async def test_requests_go_on_while_any_decode_worker_lives(servers, tiny):
    prefill, *decoders = [servers.worker(tiny, "kv_both") for _ in range(3)]
    router = servers.router(prefill, *decoders)
    counts = {"status": "ok", "prefill_instances": 1, "decode_instances": 2}
    assert await router.ok("/healthcheck") == counts
    expected = await router.choices(PROMPT)

    decoders[0].process.kill()
    assert await router.choices(PROMPT) == expected
    prefill.process.send_signal(signal.SIGSTOP)
    assert await router.choices(PROMPT) == expected
    prefill.process.kill()
    assert await router.metric("baton:failovers_total") >= 1
    assert [worker["healthy"] for worker in router.workers()] == [False, False, True]

    endless = GREEDY | {"prompt": PROMPT, "max_tokens": 100_000, "stream": True}
    async with router.open(COMPLETIONS, endless) as reply:
        decoders[1].process.kill()
        *_, last, done, _ = (await reply.text()).split("\n\n")
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == 502
    assert done == "data: [DONE]"

    await asyncio.to_thread(wait_for, lambda: not router.workers()[2]["healthy"])
    assert (await router.call("/health"))[0] == 503
    status, reply = await router.call(COMPLETIONS, {"prompt": PROMPT})
    assert status == 503
    assert decoders[1].url in reply["error"]["message"]


async def test_the_api_key_guards_everything_but_health(servers, tiny):
    fleet = servers.start("up", tiny, "--api-key", "secret")
    await fleet.ok("/health")
    for path in ("/v1/models", "/metrics", "/workers"):
        assert (await fleet.call(path, headers={"Authorization": "Bearer wröng"}))[0] == 401
    key = {"Authorization": "Bearer secret"}
    await fleet.ok(COMPLETIONS, {"prompt": PROMPT}, headers=key)
    for worker in await fleet.ok("/workers", headers=key):
        fleet.url = worker["url"]
        assert (await fleet.call(COMPLETIONS, {"prompt": PROMPT}))[0] == 401
    assert "secret" not in fleet.log
