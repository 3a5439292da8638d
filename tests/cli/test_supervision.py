"""`baton up` replaces whichever of its processes dies or hangs."""

import functools
import os
import signal
import socket
import tempfile

import psutil
import pytest

from baton.shared.cores import ENTRY_BYTES, ClaimTable, CoreShare
from baton.shared.errors import SetupError
from baton.shared.http.server import listen
from baton.supervisor import child, service
from baton.supervisor.liveness import LivenessProbe
from baton.supervisor.supervisor import Supervisor
from tests.support.models import random_tokens
from tests.support.processes import children_of, has_ended
from tests.support.servers import run_baton, wait_for

PROMPT = random_tokens(50)


@pytest.fixture(scope="module")
def fleet(module_servers, tiny):
    return module_servers.start("up", tiny, "--hang-timeout", 3, "--health-timeout", 2)


def pids_once_healthy(fleet, without=None):
    def pids():
        found = [worker["pid"] for worker in fleet.workers() if worker["healthy"]]
        return len(found) == 2 and without not in found and found

    return wait_for(pids)


async def test_a_stopped_worker_is_replaced(fleet):
    prefill, decode = pids_once_healthy(fleet)
    expected, stopped = await fleet.choices(PROMPT), psutil.Process(prefill)
    stopped.suspend()
    assert await fleet.choices(PROMPT, cache_salt="meanwhile") == expected
    assert pids_once_healthy(fleet, without=prefill)[1] == decode
    assert has_ended(stopped)
    assert "The prefill process showed no sign of life for 3 s and was killed" in fleet.log
    assert await fleet.choices(PROMPT, cache_salt="afterwards") == expected
    assert await fleet.worker("prefill").metric("baton:kv_sent_bytes_total") > 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_the_router_is_replaced_on_its_port_and_finds_its_workers_again(fleet, number):
    workers, expected = pids_once_healthy(fleet), await fleet.choices(PROMPT)
    children = children_of(fleet.process.pid)
    (router,) = [each for each in children if each.pid not in workers]
    route = f"/workers/{fleet.workers()[0]['id']}"
    await fleet.ok(route, {"draining": True}, method="PATCH")
    router.send_signal(number)
    assert await fleet.choices(PROMPT) == expected  # It waits for the next router.
    assert has_ended(router)
    assert pids_once_healthy(fleet) == workers
    assert [worker["draining"] for worker in fleet.workers()] == [True, False]
    await fleet.ok(route, {"draining": False}, method="PATCH")


def test_a_process_that_stops_answering_misses_checks_but_one_that_loads_does_not():
    def missed_after(checks):
        for _ in range(checks):
            probe.check()
        return probe.missed

    with socket.create_server(("127.0.0.1", 0)) as server:
        probe = LivenessProbe(os.getpid(), server.family, server.getsockname())
        assert missed_after(1000) == 0
        with server.accept()[0] as connection:
            assert connection.recv(1000).startswith(b"GET /live ")
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            wait_for(lambda: missed_after(100) > 90)
            connection.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")
            wait_for(lambda: missed_after(1) == 0)
        probe.close()


def test_a_full_disk_is_named_before_any_worker_starts(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
    with pytest.raises(SetupError, match=r"No space left on device\. Set TMPDIR"):
        Supervisor({}, 20).share_cores(2, None)


def test_a_stopped_process_loses_its_claim_on_the_cores_long_before_it_is_killed():
    with tempfile.TemporaryFile() as claims_file:
        claims_file.truncate(ENTRY_BYTES)
        slot, words = child.CoreSlot(claims_file.fileno(), 0, None), ["router", "--decoder-ports"]
        running = service.Service("busy", words, listen("127.0.0.1", 0), {}, 20, slot)
        try:
            CoreShare(table := ClaimTable(claims_file.fileno()), 0, 2, None).claim(decoding=False)
            (process := psutil.Process(running.process.pid)).suspend()
            wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
            assert table.claims[0] > 0
            for _ in range(round(0.5 / service.POLL_SECONDS)):
                running.end_if_hung()
            assert (table.claims[0], running.exit_reason) == (0, None)
        finally:
            running.process.reap(0)


@pytest.mark.slow
def test_workers_that_the_router_must_refuse_end_the_launch(tiny):
    flags = "--require-same-fingerprint", "--prefill-args", "--kernels torch"
    done = run_baton("up", tiny, "--port", 0, *flags)
    assert done.returncode == 1
    assert "differs from the fleet in its kernels. Compare --prefill-args" in done.stderr


HANG_ONCE = """
import pathlib, sys, threading

if "serve" in sys.orig_argv:
    from baton.shared.engine.executor import Executor

    run, marker = Executor.run, pathlib.Path(__file__).with_name("hang")
    def hang_once(executor, plans):
        if plans[0].batch.decodes and marker.exists():
            marker.unlink()
            threading.Event().wait()
        return run(executor, plans)
    Executor.run = hang_once
"""


@pytest.mark.slow
async def test_a_hung_step_is_replaced_and_its_request_is_answered(servers, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG_ONCE)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    fleet = servers.start("up", tiny, "--hang-timeout", 2, env=os.environ | {"PYTHONPATH": path})
    expected = await fleet.choices(PROMPT)
    (tmp_path / "hang").touch()
    assert await fleet.choices(PROMPT) == expected
    assert "A step hangs" in fleet.log
    assert "The decode process exited with status 1. It restarts in 1 s" in fleet.log
