"""`baton up`, from start to end."""

import json
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.support.models import random_tokens, undated_template
from tests.support.processes import children_of, has_ended
from tests.support.servers import run_baton, wait_for

LAUNCH = Path(__file__).parents[2] / "launch.sh"


def gone(processes):
    return all(map(has_ended, processes))


@pytest.mark.slow
async def test_launch_serves_the_default_model_from_one_copy_of_its_weights(
    servers, packed_weights, tmp_path
):
    # The printed request has no seed, and a sampled answer need not mention scattering.
    greedy = "--override-generation-config.temperature=0"
    template = "--chat-template", undated_template(tmp_path)
    fleet = servers.start(greedy, *template, program=[str(LAUNCH)])
    assert [worker["role"] for worker in fleet.workers()] == ["prefill", "decode"]
    if shutil.which("curl"):
        printed = subprocess.check_output(re.search("curl .*", fleet.log)[0] + " -s", shell=True)
        assert "scatter" in json.loads(printed)["choices"][0]["message"]["content"]
    await fleet.complete(random_tokens(1000), max_tokens=4)

    launcher = psutil.Process(fleet.process.pid)
    assert len(launcher.children()) == 3
    (weights,) = {
        mapped.path
        for child in launcher.children()
        for mapped in child.memory_maps()
        if mapped.path.startswith(str(packed_weights))
    }
    used = sum(process.memory_full_info().pss for process in [launcher, *launcher.children()])
    kv_bytes = await fleet.metric("baton:kv_sent_bytes_total")
    assert used <= Path(weights).stat().st_size + 2 * kv_bytes + 1.2e9


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("ready", [True, False])
def test_no_process_outlives_the_launcher(servers, tiny, number, ready):
    fleet = servers.start("up", tiny)
    launcher = psutil.Process(fleet.process.pid)
    wait_for(lambda: fleet.url if ready else fleet.log.count("Loading") == 2)
    wait_for(lambda: len(children_of(launcher.pid)) == 3)
    children = children_of(launcher.pid)
    launcher.send_signal(number)
    assert fleet.process.wait(10) == (-number if number == signal.SIGKILL else 0)
    wait_for(lambda: gone(children), seconds=10)


async def test_a_key_may_have_any_letters(servers, tiny):
    fleet = servers.start("up", tiny, "--api-key", "pä鍵")
    await fleet.ok("/v1/models", headers={"Authorization": "Bearer pä鍵"})


async def test_two_launches_at_once_do_not_clash(servers, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "fresh"))
    first, second = servers.start("up", tiny), servers.start("up", tiny, "--decode", 2)
    assert await first.choices([5, 6]) == await second.choices([5, 6])
    assert len(second.workers()) == 3
    assert (first.log + second.log).count("weights, once") == 1


@pytest.mark.parametrize("command", ["up", "serve", "router"])
def test_a_taken_port_is_one_clear_line(tiny, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_baton(command, *([] if command == "router" else [tiny]), "--port", port)
    assert done.returncode == 1
    assert re.fullmatch(f".*port {port}: Address already in use.*--port.*\n", done.stderr)


def test_a_worker_that_cannot_start_ends_the_launch(tiny):
    done = run_baton("up", tiny, "--port", 0, "--decode-args", "--max-model-len 999999")
    assert done.returncode == 1
    assert "--max-model-len 999999 is above" in done.stderr
    assert "Traceback" not in done.stderr


def test_too_little_memory_is_said_once_for_all_workers(tiny):
    done = run_baton("up", tiny, "--port", 0, "--gpu-memory-utilization", 1e-6)
    assert done.returncode == 1
    (line,) = [line for line in done.stderr.splitlines() if "error" in line]
    assert re.match("baton: error: The weights take .* Try --quantization w8a8", line)


def test_an_unreachable_worker_is_one_clear_line(servers):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        router = servers.start("router", "--prefiller-ports", "--decoder-ports", port)
        wait_for(lambda: f"decode worker at http://127.0.0.1:{port} is down: Cannot" in router.log)
        time.sleep(0.5)  # for several more probes
    assert len(router.log.splitlines()) == 2
