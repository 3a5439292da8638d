"""The trust boundaries of docs/security.md."""

import asyncio
import socket
import subprocess
import sys

import pytest

from tests.support.models import random_tokens
from tests.support.namespaces import ADDRESSES
from tests.support.proxy import ticket_for, wire_to
from tests.support.servers import BATON, CHAT, COMPLETIONS

PROMPT = random_tokens(50)
INTERNAL = "/leases", "/lookup", "/prepare" + COMPLETIONS, "/generate" + COMPLETIONS
EMPTY = "--prefiller-ports", "--decoder-ports"


async def test_a_client_cannot_send_a_worker_to_an_address_or_use_internal_routes(servers, tiny):
    split = servers.split(tiny)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        ticket = {"do_remote_prefill": True, "lease": "0" * 32, "remote_host": "127.0.0.1"}
        ticket["remote_port"] = trap.getsockname()[1]
        expected = await split.router.choices(PROMPT)
        assert await split.router.choices(PROMPT, kv_transfer_params=ticket) == expected
        split.prefill.process.kill()
        assert await split.router.choices(PROMPT, kv_transfer_params=ticket) == expected
    assert await split.decode.metric("baton:kv_transfer_failures_total") == 0
    for inner in INTERNAL:
        assert (await split.router.call(inner, {"prompt": PROMPT}))[0] == 404


async def test_the_api_key_guards_everything_but_health(servers, tiny):
    fleet = servers.start("up", tiny, "--api-key", "secret")
    await fleet.ok("/health")
    for path in ("/v1/models", "/metrics", "/workers"):
        assert (await fleet.call(path, headers={"Authorization": "Bearer wröng"}))[0] == 401
    assert (await fleet.call("/workers/any:1", method="DELETE"))[0] == 401
    key = {"Authorization": "Bearer secret"}
    await fleet.ok(COMPLETIONS, {"prompt": PROMPT}, headers=key)
    for worker in await fleet.ok("/workers", headers=key):
        fleet.url = worker["url"]
        for path in (COMPLETIONS, *INTERNAL):
            assert (await fleet.call(path, {"prompt": PROMPT}))[0] == 401
    assert "secret" not in fleet.log


async def test_a_web_page_or_a_proxied_client_cannot_change_the_fleet(servers):
    router = servers.start("router", *EMPTY)
    for header in ("Origin", "X-Forwarded-For"):
        body = {"url": router.url, "role": "decode"}
        assert (await router.call("/workers", body, headers={header: "example.invalid"}))[0] == 403
    assert router.workers() == []


@pytest.mark.parametrize(("key", "statuses"), [("", [404, 403]), ("secret", [404, 404])])
def test_another_host_needs_the_key_to_change_the_fleet(two_hosts, servers, key, statuses):
    flags = "--host", ADDRESSES[0], f"--api-key={key}"
    router = servers.start("router", *EMPTY, *flags, program=[*two_hosts[0], *BATON])
    ask = (
        f"import http.client; c = http.client.HTTPConnection('{ADDRESSES[0]}', {router.port});"
        f"c.request('DELETE', '/workers/any:1', headers={{'Authorization': 'Bearer {key}'}});"
        "print(c.getresponse().status)"
    )
    assert [
        int(subprocess.check_output([*host, sys.executable, "-c", ask])) for host in two_hosts
    ] == statuses


async def test_curve_hides_the_transfer_and_shuts_out_other_keys(servers, tiny, tmp_path):
    def worker(role, key, **extra):
        (file := tmp_path / key).write_text(key * 16 + "\n")
        return servers.worker(tiny, role, curve_key_file=str(file), **extra)

    async def overhear(data):
        heard.extend(data)
        return data

    prefill, friend = worker("kv_producer", "a", lease_seconds=600), worker("kv_consumer", "a")
    strangers = [
        worker("kv_consumer", "b", timeout_seconds=1),
        servers.worker(tiny, "kv_consumer", timeout_seconds=1),
    ]
    prompt, heard = random_tokens(6000), bytearray()  # More than one whole chunk.
    ticket = await ticket_for(prefill, prompt)
    refused = await asyncio.gather(
        *(s.choices(prompt, kv_transfer_params=ticket) for s in strangers)
    )
    assert await prefill.metric("baton:kv_sent_bytes_total") == 0
    async with wire_to(ticket["remote_port"], lambda: overhear) as relay:
        ticket["remote_port"] = relay.port
        assert [await friend.choices(prompt, kv_transfer_params=ticket)] * 2 == refused
    assert await friend.metric("baton:kv_received_tokens_total") == 5999
    assert (len(heard) > 9e6, b"Chunk" in heard) == (True, False)


async def test_a_chat_template_cannot_reach_python(servers, tiny):
    escape = "{{ messages.__class__.__mro__[1].__subclasses__() | length }}"
    worker = servers.start("serve", tiny, "--chat-template", escape)
    status, reply = await worker.call(CHAT, {"messages": [{"role": "user", "content": "Hi"}]})
    assert (status, "unsafe" in reply["error"]["message"]) == (400, True)
