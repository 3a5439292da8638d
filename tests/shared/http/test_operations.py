"""What an operator sets up around a server: keys, TLS, CORS, probes, deadlines and the log."""

import asyncio
import json
import shutil
import socket
import ssl
import subprocess

import aiohttp
import psutil
import pytest

from tests.support.servers import CHAT, COMPLETIONS, Client, run_baton, wait_for

EMPTY = "--prefiller-ports", "--decoder-ports"
FIRST, SECOND, ADMIN, PROMPT = "key-one", "key-two", "key-admin", "my private words"
PAGE = "https://app.example"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def certify(path):
    """Writes a self-signed certificate for loopback, with its key in the same file."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout -"
    path.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    return path


def trusting(certificate, presenting=None):
    context = ssl.create_default_context(cafile=certificate)
    if presenting:
        context.load_cert_chain(presenting)
    return context


class Fleet(Client):
    """`baton up` with everything turned on. Its clients need a certificate too."""

    def __init__(self, servers, model, folder):
        self.certificate, config = certify(folder / "tls.pem"), folder / "flags.yaml"
        config.write_text(f"api-key: [{FIRST}, {SECOND}]\nadmin-key: {ADMIN}\nroot-path: /llm/\n")
        self.server = servers.start(
            *("up", model, "--config", config, "--keyless-metrics", "--log-format", "json"),
            *("--ssl-certfile", self.certificate, "--ssl-ca-certs", self.certificate),
            *("--ssl-cert-reqs", 2, "--allowed-origins", json.dumps([PAGE])),
        )
        super().__init__(self.server.url)

    def open(self, path, body=None, method=None, **options):
        usual = {"ssl": trusting(self.certificate, self.certificate), "headers": bearer(SECOND)}
        return super().open(path, body, method, **usual | options)

    def lines_about(self, request, count):
        """Waits for so many lines, and returns them by process."""

        def found():
            whole = self.server.log.rpartition("\n")[0].splitlines()
            lines = [json.loads(line) for line in whole if line.startswith("{")]
            own = [line for line in lines if line["request_id"] == request]
            return len(own) >= count and own

        lines = wait_for(found, 30)
        assert len(lines) == count
        return {line["process"]: line for line in lines}


@pytest.fixture(scope="module")
def fleet(module_servers, tiny, tmp_path_factory):
    return Fleet(module_servers, tiny, tmp_path_factory.mktemp("operations"))


@pytest.fixture(scope="module")
def router(module_servers):
    return module_servers.start("router", *EMPTY, "--admin-key", ADMIN, "--header-timeout", 1)


async def test_tls_shuts_out_plain_http_and_clients_without_a_certificate(fleet):
    assert fleet.url.startswith("https://")
    await fleet.ok("/health")
    with pytest.raises(aiohttp.ClientError):
        await fleet.call("/health", ssl=trusting(fleet.certificate))
    with pytest.raises(aiohttp.ClientError):
        await Client(fleet.url.replace("https", "http")).call("/health")


async def test_a_renewed_certificate_is_taken_and_a_broken_one_is_not(servers, tmp_path):
    served, renewed = certify(tmp_path / "served.pem"), certify(tmp_path / "renewed.pem")
    router = servers.start("router", *EMPTY, "--ssl-certfile", served, "--enable-ssl-refresh")
    await router.ok("/live", ssl=trusting(served))
    for change, said in (
        (lambda: shutil.copy(renewed, served), "was renewed"),
        (lambda: served.write_text("broken"), "earlier certificate stays"),
    ):
        change()
        await asyncio.sleep(1.1)
        await router.ok("/live", ssl=trusting(renewed))
        assert said in router.log
    done = run_baton("router", *EMPTY, "--port", 0, "--ssl-certfile", served)
    assert (done.returncode, done.stderr.count("\n"), str(served) in done.stderr) == (1, 1, True)


async def test_only_the_admin_key_changes_the_fleet(fleet, router):
    for key, listing, change in (
        (FIRST, 200, 403),
        (SECOND, 200, 403),
        (ADMIN, 200, 404),
        ("x", 401, 401),
    ):
        assert (await fleet.call("/workers", headers=bearer(key)))[0] == listing
        for method in ("PATCH", "DELETE"):
            status, _ = await fleet.call("/workers/a:1", {}, method=method, headers=bearer(key))
            assert status == change
    assert (await fleet.call("/workers", {}))[0] == 403
    await router.ok("/workers")  # It has only an admin key.
    assert (await router.call("/workers", {}))[0] == 401
    assert (await router.call("/workers", {}, headers=bearer(ADMIN)))[0] == 400
    children = psutil.Process(fleet.server.process.pid).children()
    assert children and not any("key-" in " ".join(child.cmdline()) for child in children)


async def test_metrics_can_go_without_a_key_and_count_outcomes(fleet):
    names = "vllm:request_success_total", "vllm:request_queue_time_seconds_count"
    names += "vllm:request_generation_tokens_sum", "baton:request_errors_total"
    before = [await fleet.metric(name) for name in names]
    await fleet.complete([5], n=2, max_tokens=3)
    await fleet.call("/nowhere")
    after = [await fleet.metric(name) for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [2, 1, 6, 1]
    async with fleet.open("/metrics", headers={}) as reply:
        assert 'finished_reason="length"' in await reply.text()


async def test_a_router_without_workers_is_alive_but_not_ready(router):
    assert [(await router.call(path))[0] for path in ("/live", "/health")] == [200, 503]
    assert "/health" not in router.log


async def test_routes_are_also_under_the_root_path(fleet):
    body = {"prompt": [5], "max_tokens": 2}
    assert await fleet.stream(f"/llm{COMPLETIONS}", body)
    await fleet.ok("/llm/live", headers={})
    assert (await fleet.call("/llm/v1/models", headers={}))[0] == 401
    assert (await fleet.call("/llm/workers", {}))[0] == 403
    assert (await fleet.call("/llmx/live"))[0] == 404


async def test_only_a_listed_origin_may_call(fleet, router):
    asking = {"Access-Control-Request-Method": "POST"}
    asking |= {"Access-Control-Request-Headers": "authorization"}
    for server, origin, status in (
        (fleet, PAGE, 204),
        (fleet, f"{PAGE}.org", 403),
        (router, PAGE, 405),
    ):
        allowed = origin if status == 204 else None
        async with server.open(CHAT, None, "OPTIONS", headers=asking | {"Origin": origin}) as reply:
            assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (
                status,
                allowed,
            )
        headers = {"Origin": origin} | bearer(FIRST)
        async with server.open(
            COMPLETIONS, {"prompt": [5], "stream": True}, headers=headers
        ) as reply:
            assert reply.headers.get("Access-Control-Allow-Origin") == allowed


def test_slow_headers_are_cut_off_but_idle_connections_and_slow_bodies_are_not(router):
    silent, slow, idle, sending = (
        socket.create_connection(("127.0.0.1", router.port), timeout=30) for _ in range(4)
    )
    ask = b"GET /live HTTP/1.1\r\nHost: a\r\n\r\n"
    with silent, slow, idle, sending:
        head = f"POST /workers HTTP/1.1\r\nHost: a\r\nX-Api-Key: {ADMIN}\r\nContent-Length: 2"
        sending.sendall(head.encode() + b"\r\n\r\n")
        for each in (idle, slow):
            each.sendall(ask)
            assert b" 200 " in each.recv(1000)
        sending.sendall(b"{")
        slow.sendall(ask[:-2])
        assert (silent.recv(1), slow.recv(1)) == (b"", b"")
        idle.sendall(ask)
        sending.sendall(b"}")
        assert b" 200 " in idle.recv(1000) and b" 400 " in sending.recv(1000)


@pytest.mark.parametrize("stream", [False, True])
async def test_each_process_logs_one_line_with_tokens_and_times(fleet, stream):
    name = f"logged-{stream}"
    body = {"prompt": [5 + stream] * 40, "max_tokens": 3, "ignore_eos": True, "stream": stream}
    async with fleet.open(
        COMPLETIONS, body, headers=bearer(FIRST) | {"X-Request-Id": name}
    ) as reply:
        await reply.read()
    lines = fleet.lines_about(name, 3)
    for line in lines.values():
        assert (line["status"], line["outcome"], line["prompt_tokens"]) == (200, "ok", 40)
    router, decode = lines["router"], lines["decode"]
    assert router["output_tokens"] == decode["output_tokens"] == 3
    assert router["prefill"] != router["decode"] and decode["finish_reason"] == "length"
    assert decode["queue_seconds"] <= decode["first_token_seconds"] <= decode["seconds"]
    assert ("first_token_seconds" in router) == stream


async def test_a_client_that_leaves_is_logged_as_such(fleet):
    body = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    async with fleet.open(
        COMPLETIONS, body, headers=bearer(FIRST) | {"X-Request-Id": "left"}
    ) as reply:
        await reply.content.readline()
    await fleet.until_empty()
    lines = fleet.lines_about("left", 3)
    for line in lines["router"], lines["decode"]:
        assert (line["status"], line["outcome"]) == (499, "disconnected")
        assert line["output_tokens"] > 0


async def test_a_refusal_is_logged_without_keys_or_prompts(fleet):
    for status, lines, path, key in (
        (400, 2, COMPLETIONS, FIRST),
        (401, 1, COMPLETIONS, "key-wrong"),
        (404, 1, f"/{FIRST}/x?prompt={PROMPT}", FIRST),
    ):
        headers = bearer(key) | {"X-Request-Id": str(status)}
        await fleet.call(path, {"prompt": PROMPT, "n": PROMPT}, headers=headers)
        line = fleet.lines_about(str(status), lines)["router"]
        assert (line["status"], line["outcome"]) == (status, "refused")
        assert line.get("param") == ("n" if status == 400 else None)
    assert not any(secret in fleet.server.log for secret in ("key-", "private"))
