"""Ranks that something else starts: torchrun, Ray, and a second host."""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.engines import LocalLLM
from tests.support.namespaces import ADDRESSES
from tests.support.processes import external_ranks, free_port, has_ended
from tests.support.sameness import as_served, served_answers, sixteen_requests
from tests.support.servers import BATON, wait_for

REQUESTS = sixteen_requests(longest=40, max_tokens=4)
EXTERNAL = "--distributed-executor-backend", "external_launcher"


async def assert_same_as_one_process(worker, model):
    expected = as_served(LocalLLM(model).answers(REQUESTS))
    assert await served_answers(worker, REQUESTS) == expected


async def test_torchrun(servers, tiny):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "--", "baton"]
    worker = servers.start("serve", tiny, "-tp", 2, "-ep", *EXTERNAL, program=torchrun)
    await assert_same_as_one_process(worker, tiny)
    ranks = psutil.Process(worker.process.pid).children()
    next(rank for rank in ranks if rank.environ()["RANK"] == "0").terminate()
    assert worker.process.wait(20) == 0


@pytest.fixture
def ray_cluster(monkeypatch, tmp_path):
    """Its address. It stays on loopback, and reports nothing to anybody."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
    import ray

    settings = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 100 << 20}
    # Without this file, Ray asks the clouds' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        cluster = ray.init("local", **settings)
    yield cluster.address_info["gcs_address"]
    ray.shutdown()


@pytest.mark.slow
async def test_ray(ray_cluster, servers, tiny):
    def start(*flags):
        backend, environment = "--distributed-executor-backend=ray", {"RAY_ADDRESS": ray_cluster}
        return servers.start("serve", tiny, *flags, backend, env=os.environ | environment)

    def actors():
        """Ray's other processes come and go, which `process_iter` allows for."""
        ours, everyone = psutil.Process().children(True), psutil.process_iter(["name"])
        return [each for each in everyone if each in ours and "_Actor" in each.info["name"]]

    worker, too_large = start("-dp", 2, "-ep"), start("-dp", 4)
    await assert_same_as_one_process(worker, tiny)
    assert too_large.process.wait(60) == 1
    assert "4 ranks need 4 CPUs" in too_large.log
    (actor,) = actors()
    worker.process.terminate()
    assert worker.process.wait(20) == 0
    wait_for(lambda: has_ended(actor), 10)


@pytest.mark.slow
async def test_two_hosts_share_memory_within_and_use_gloo_between(two_hosts, servers, tiny):
    flags = ["-tp", "2", "-dp", "2", "-ep", "--enable-eplb", "--eplb-config.step_interval=2"]
    leader, *_ = (
        servers.start(
            "serve", tiny, *flags, *EXTERNAL, program=[*two_hosts[n // 2], *BATON], env=env
        )
        for n, env in enumerate(external_ranks(4, ADDRESSES[0]))
    )
    ask = (
        "import asyncio, sys; from tests.support import sameness as s, servers;"
        "worker = servers.Client(sys.argv[1]);"
        "print(asyncio.run(s.served_answers(worker, s.sixteen_requests(40, 4))))"
    )
    command = [*two_hosts[0], sys.executable, "-c", ask, leader.url]
    answers = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3])
    assert answers.strip() == str(as_served(LocalLLM(tiny).answers(REQUESTS)))
    assert "on 2 hosts" in leader.log


def test_ranks_with_different_weights_are_refused(servers, tiny_of, tmp_path):
    started = []
    for seed, env in enumerate(external_ranks(2)):  # The same name, in two hub caches.
        entry = tmp_path / f"hub{seed}" / "models--some--model"
        shutil.copytree(tiny_of("granitemoe", seed), entry / "snapshots" / ("0" * 40))
        (entry / "refs").mkdir()
        (entry / "refs" / "main").write_text("0" * 40)
        env |= {"HF_HUB_CACHE": str(entry.parent), "HF_HUB_OFFLINE": "1"}
        started.append(servers.start("serve", "some/model", "-tp", 2, *EXTERNAL, env=env))
    assert started[0].process.wait(300) == 1
    assert "All ranks need the same checkpoint" in started[0].log
    started[1].process.wait(60)
