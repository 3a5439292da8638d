"""What every server does with compressed bodies, keys, malformed HTTP and too many clients."""

import asyncio
import contextlib
import gzip
import json
import os
import resource
import socket
import zlib

import psutil
import pytest

from baton.client import new_session
from baton.shared.errors import SetupError
from baton.shared.http import faults
from baton.shared.http.inflater import Inflater
from tests.support.servers import COMPLETIONS, run_baton, wait_for

EMPTY = "--prefiller-ports", "--decoder-ports"
KEY, PROMPT = "sesame-4711", "my private words"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
GZIP = {"Content-Encoding": "gzip"}
CHANGE = json.dumps({"draining": True}).encode()


@pytest.fixture(scope="module")
def router(module_servers):
    """Its key comes from a file that was saved on Windows."""
    return module_servers.start("router", *EMPTY, env=os.environ | {"VLLM_API_KEY": f" {KEY}\r"})


def bare_deflate(data):
    return zlib.compress(data, wbits=-zlib.MAX_WBITS)


@pytest.mark.parametrize("step", [1, 1000, 1 << 20])
@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("GZIP", lambda data: gzip.compress(data[: 1 << 17]) + gzip.compress(data[1 << 17 :])),
        ("deflate", zlib.compress),
        ("deflate", bare_deflate),
    ],
)
def test_a_body_is_inflated_in_bounded_pieces(encoding, compress, step):
    body, inflater = b"some words " * 50_000, Inflater(encoding)
    data = compress(body)
    pieces = [p for at in range(0, len(data), step) for p in inflater.feed(data[at : at + step])]
    inflater.finish()
    assert b"".join(pieces) == body
    assert max(map(len, pieces)) <= 1 << 16


@pytest.mark.parametrize(
    ("encoding", "data", "status", "word"),
    [
        ("gzip", gzip.compress(CHANGE), 404, "no worker"),  # So the body was understood.
        ("utf-8", CHANGE, 404, "no worker"),
        ("gzip", CHANGE, 400, "encoding"),
        ("gzip", gzip.compress(CHANGE)[:-4], 400, "encoding"),
        ("br", CHANGE, 415, "gzip"),
    ],
    ids=["gzip", "no compression", "plain", "cut", "brotli"],
)
async def test_a_body_must_match_its_encoding(router, encoding, data, status, word):
    headers = AUTHORIZED | {"Content-Encoding": encoding}
    got, reply = await router.call("/workers/a:1", method="PATCH", data=data, headers=headers)
    assert (got, word in reply["error"]["message"]) == (status, True)


def exchange(server, data):
    """Everything that the server sends before it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.mark.parametrize(("key", "status"), [("wrong", b"401"), (KEY, b"413")])
def test_a_refused_body_is_not_inflated(router, key, status):
    """The body is damaged past the limit. Inflating that far would end the connection."""
    body = gzip.compress(b" " * (1 << 20)) * 1024 + b"not gzip"
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Encoding: gzip\r\nContent-Length: {len(body)}\r\n\r\n"
    after = b"GET /version HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    after += f"Authorization: Bearer {KEY}\r\n\r\n".encode()
    replies = exchange(router, head.encode() + body + after).split(b"HTTP/1.1 ")
    assert [reply[:3] for reply in replies[1:]] == [status, b"200"]


def test_malformed_http_leaves_no_key_and_no_prompt_in_the_log(router):
    start = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}"
    body = json.dumps({"prompt": PROMPT})
    for request in (
        f"{start}\r\r\nContent-Length: {len(body)}\r\n\r\n{body}",
        f"{start}\r\nContent-Length: 5\r\n\r\n{body}",
        f"{start}\r\nTransfer-Encoding: chunked\r\n\r\n{body}\r\n",
        f"{start}{PROMPT * 1000}\r\n\r\n",
        f"GET /?prompt={PROMPT} HTTP/1.1\r\n\r\n",
    ):
        assert b" 400 " in exchange(router, request.encode())
    expectation = f"{start}\r\nConnection: close\r\nExpect: {PROMPT}\xff\r\n\r\n"
    assert exchange(router, expectation.encode("latin-1"))
    assert router.log.count("malformed HTTP") == 1
    assert not any(secret in router.log for secret in (KEY, "private"))


def test_an_unexpected_error_is_logged_without_what_it_quotes(caplog):
    try:
        int(PROMPT)
    except ValueError as error:
        faults.log_failure(error)
    assert "ValueError" in caplog.text
    assert "int(PROMPT)" in caplog.text
    assert PROMPT not in caplog.text


async def test_white_space_around_a_key_does_not_count(router):
    for given in (f"Bearer {KEY}", f"bearer   {KEY} "):
        await router.ok("/workers", headers={"Authorization": given})
    for given in (KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer "):
        assert (await router.call("/workers", headers={"Authorization": given}))[0] == 401
    async with new_session(f"\ufeff{KEY}\r\n") as session:
        assert (await session.get(f"{router.url}/workers")).status == 200


@pytest.mark.parametrize(
    ("key", "words"),
    [(f"{KEY}\n{KEY}", "line break"), (f"{KEY}\u200b", "invisible"), (" ", "only")],
)
def test_a_key_that_cannot_work_is_refused(key, words):
    with pytest.raises(SetupError, match=words) as refusal:
        new_session(key)
    assert KEY not in str(refusal.value)


def test_a_bad_key_is_refused_by_name_and_not_shown():
    result = run_baton("router", env=os.environ | {"VLLM_API_KEY": f"{KEY}\r{KEY}"})
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert ("VLLM_API_KEY" in result.stderr, KEY in result.stderr) == (True, False)


@pytest.mark.parametrize(("spare", "cause"), [(2, "Too many open files"), (60, "half of the")])
async def test_a_server_without_descriptors_says_so_once_and_recovers(servers, spare, cause):
    router = servers.start("router", *EMPTY)
    address, process = ("127.0.0.1", router.port), psutil.Process(router.process.pid)
    await router.ok("/version")
    process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + spare,) * 2)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(address))
        wait_for(lambda: cause in router.log)
        waiting = asyncio.create_task(router.ok("/workers"))
        await asyncio.sleep(0.3)
    assert await waiting == []
    assert router.log.count("New connections must wait") == 1
    assert len(router.log) < 500
