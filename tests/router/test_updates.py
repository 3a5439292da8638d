"""A fleet takes new weights under load, and each answer is wholly that of the version it names."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from benchmarks import rollout
from tests.support.models import random_tokens
from tests.support.servers import COMPLETIONS, GREEDY, Client
from tests.support.stand_in import entry_of, joined

UPDATE = "/update_weights_from_disk"
SHARED = random_tokens(80)
ASKED = [
    GREEDY | {"prompt": SHARED + [7] * length, "max_tokens": 6 * length} for length in (1, 2, 5)
]
ASKED.append(ASKED[1] | {"temperature": 1, "seed": 3, "n": 2})
ENDLESS = GREEDY | {"prompt": [5], "max_tokens": 100_000, "stream": True}
HITS = "vllm:prefix_cache_hits_total"


@pytest.fixture(scope="module")
def versions(tiny, tiny_of):
    return [tiny, tiny_of("granitemoe", 1), tiny_of("granitemoe", 2)]


@pytest.fixture(scope="module")
def lone(module_servers, versions):
    return [module_servers.worker(each, "kv_both") for each in versions]


@pytest.fixture(scope="module")
def fleet(module_servers, tiny, tmp_path_factory):
    """Without a wait for workers, a request that met a closed worker would fail."""
    disk = tmp_path_factory.mktemp("disk")
    flags = "--require-same-fingerprint", "--worker-wait", 0, "--prefix-cache-dir", disk
    return module_servers.start("up", tiny, *flags)


async def answer(server, body, stream=False):
    """Returns the fingerprint, and each sample's tokens and logprobs."""
    chunks = (
        await server.stream(COMPLETIONS, body) if stream else [await server.ok(COMPLETIONS, body)]
    )
    (fingerprint,) = {chunk["system_fingerprint"] for chunk in chunks}
    samples = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        samples.setdefault(choice["index"], []).extend(pairs)
    return fingerprint, samples


async def update(server, path, **fields):
    reply = await server.ok(UPDATE, {"model_path": str(path)} | fields)
    assert reply["success"]
    return reply["system_fingerprint"]


async def post(server, path):
    return await server.ok(path, method="POST")


async def swap_under_load(front, updated, paths, lone):
    """Swaps the weights of `updated` while clients ask `front`."""
    expected = [dict([await answer(each, body) for each in lone]) for body in ASKED]
    assert len({json.dumps(each) for each in expected[0].values()}) == len(lone)
    named, done = [], False

    async def client(number):
        for turn in itertools.count():
            if done:
                return
            salt = {"cache_salt": f"{number} {turn}"} if turn % 3 == 0 else {}  # for a hand-off
            fingerprint, samples = await answer(front, ASKED[number] | salt, stream=turn % 2)
            assert samples == expected[number][fingerprint]
            named.append(fingerprint)

    async with asyncio.timeout(300), asyncio.TaskGroup() as group:
        for number in range(len(ASKED)):
            group.create_task(client(number))
        for path in paths:
            new, before = await update(updated, path), len(named)
            assert (await answer(front, ASKED[0]))[0] == new
            while named[before:].count(new) < len(ASKED):
                await asyncio.sleep(0.01)
        done = True
    assert set(named) == set(expected[0])


async def test_ten_swaps_of_a_split_under_load(fleet, versions, lone):
    await swap_under_load(fleet, fleet, [versions[turn % 3] for turn in range(1, 11)], lone)
    assert await fleet.metric("baton:kv_received_tokens_total") > 0
    assert await fleet.metric(HITS) > 0
    assert await fleet.metric("baton:disk_cache_loaded_tokens_total") > 0  # A version came back.
    assert await fleet.metric("baton:failovers_total") == 0
    assert "differs from" not in fleet.log
    assert (await fleet.ok("/v1/models"))["data"][0]["root"] == versions[1]


async def test_agents_get_the_new_version_too(fleet, versions, lone):
    text = "Tell me more. " * 30  # It is long enough for an entry on disk.
    bodies = {
        "/v1/responses": {"input": text, "max_output_tokens": 16},
        "/v1/messages": {"messages": [{"role": "user", "content": text}], "max_tokens": 16},
    }

    async def answers(server):
        found = []
        for route, body in bodies.items():
            reply = await server.ok(route, body | {"temperature": 0})
            blocks = reply.get("content") or reply["output"][0]["content"]
            found.append((reply["system_fingerprint"], blocks[0]["text"]))
        return found

    seen = []
    for number in (0, 2):
        new = await update(fleet, versions[number])
        seen.append(await answers(fleet))
        assert seen[-1] == await answers(lone[number]) == [(new, seen[-1][0][1])] * 2
    assert seen[0][0][1] != seen[1][0][1]


async def test_workers_take_turns_and_one_may_be_updated_behind_the_router(servers, versions, lone):
    keys = "--api-key", "client", "--admin-key", "operator"
    worker = servers.worker(versions[0], "kv_both")
    router = servers.start("router", "--decoder-ports")
    async with joined(router, decode=[worker]):
        await swap_under_load(router, worker, versions[1:] + versions[:1], lone)
        other = Client(lone[0].url)
        async with joined(router, decode=[other]):
            expected = await answer(other, ASKED[0])
            async with router.open(COMPLETIONS, ENDLESS) as running:
                await running.content.readline()
                updating = asyncio.create_task(update(router, versions[0]))
                for _ in range(5):
                    assert await answer(router, ASKED[0]) == expected
                await router.ok("/health")
                assert not updating.done()
            assert await updating == expected[0]
    guarded = servers.worker(versions[0], "kv_both", *keys)
    router = servers.start("router", "--decoder-ports", guarded.port, "--worker-wait", 60, *keys)
    body = {"model_path": versions[1]}
    for server, path in itertools.product((router, guarded), (UPDATE, "/pause", "/resume")):
        assert (await server.call(path, body, headers={"X-Api-Key": "client"}))[0] == 403
    assert (await guarded.call("/staged_weights", body, headers={"X-Api-Key": "client"}))[0] == 403
    assert (await router.ok(UPDATE, body, headers={"X-Api-Key": "operator"}))["success"]


async def test_a_bad_checkpoint_leaves_the_old_weights_serving(fleet, versions, tiny_of, tmp_path):
    before = await answer(fleet, ASKED[0])
    cut, lacking, diverged = (shutil.copytree(versions[2], tmp_path / name) for name in "abc")
    tensors = load_file(shard := diverged / "model-00001-of-00002.safetensors")
    tensors = {name: each.clone() for name, each in tensors.items()}
    tensors[query := "model.layers.0.self_attn.q_proj.weight"][3, 5] = float("nan")
    save_file(tensors, shard)
    os.truncate(cut / "model-00002-of-00002.safetensors", 5000)
    (lacking / "model-00001-of-00002.safetensors").unlink()
    for body, words in [
        ({"model_path": str(cut)}, "model-00002"),
        ({"model_path": str(lacking)}, "model-00001"),
        ({"model_path": str(diverged)}, f"{query} holds NaN"),
        ({"model_path": str(tmp_path)}, "config.json"),
        ({"model_path": "owner/name"}, "no folder or file"),
        ({"model_path": tiny_of("llama")}, "architecture: llama against granitemoe"),
        ({"model_path": versions[2], "load_format": "dummy"}, "load_format"),
        ({}, "model_path"),
    ]:
        status, reply = await fleet.call(UPDATE, body)
        assert (status, reply["success"]) == (400, False)
        assert words in reply["message"]
    assert await answer(fleet, ASKED[0]) == before


async def test_a_folder_that_is_overwritten_and_a_restart(fleet, versions, lone, tmp_path):
    folder = tmp_path / "latest"
    for number in (1, 2):
        shutil.copytree(versions[number], folder, dirs_exist_ok=True)
        await update(fleet, folder)
        assert await answer(fleet, ASKED[0]) == await answer(lone[number], ASKED[0])
    shutil.rmtree(folder)
    decode = fleet.worker("decode")
    pid = (await entry_of(fleet, decode))["pid"]
    mapped = {m.path for m in psutil.Process(pid).memory_maps() if ".packed" in m.path}
    assert len(mapped) == 1
    fleet.process.send_signal(signal.SIGSTOP)  # Until it goes on, it restarts nothing.
    try:
        os.kill(pid, signal.SIGKILL)
        await entry_of(fleet, decode, lambda entry: not entry["healthy"])
        status, reply = await fleet.call(UPDATE, {"model_path": versions[0]})
    finally:
        fleet.process.send_signal(signal.SIGCONT)
    assert status == 503 and "is down" in reply["message"]
    await entry_of(fleet, decode, lambda entry: entry["healthy"])
    assert await answer(fleet, ASKED[0]) == await answer(lone[2], ASKED[0])


async def test_the_cache_on_disk_is_emptied_only_on_request(fleet):
    async def cached():
        reply = await fleet.complete(random_tokens(100), max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    written = await fleet.metric("baton:disk_cache_written_bytes_total")
    assert [await cached(), await cached()] == [0, 96]
    while await fleet.metric("baton:disk_cache_written_bytes_total") == written:
        await asyncio.sleep(0.01)
    assert await post(fleet, "/reset_prefix_cache") == {"success": True}
    assert await cached() == 64
    await post(fleet, "/reset_prefix_cache?reset_external=true")
    assert await cached() == 0


@pytest.mark.parametrize("kind", ["router", "worker"])
async def test_a_pause_aborts_waits_for_or_freezes_requests(fleet, lone, versions, kind):
    server = fleet if kind == "router" else lone[0]
    generated = "vllm:generation_tokens_total"
    expected = await answer(server, ASKED[0])
    async with server.open(COMPLETIONS, ENDLESS) as running:
        await running.content.readline()
        assert await post(server, "/pause?mode=keep") == {"status": "paused"}
        assert await server.ok("/is_paused") == {"is_paused": True}
        held = asyncio.create_task(answer(server, ASKED[0]))
        assert (await server.call(UPDATE, {"model_path": versions[1]}))[0] == 409
        count = await server.metric(generated)
        await asyncio.sleep(0.3)
        assert await server.metric(generated) <= count + 1 and not held.done()
        assert await post(server, "/resume") == {"status": "resumed"}
        assert await held == expected
        waiting = asyncio.create_task(post(server, "/pause?mode=wait"))
        while not (await server.ok("/is_paused"))["is_paused"]:
            await asyncio.sleep(0.01)
        assert (await server.call(COMPLETIONS, ASKED[0]))[0] == 503
        assert not waiting.done()
        reading = asyncio.create_task(running.text())
        await post(server, "/pause")
        await waiting
        assert "aborted the request" in (await reading)[-300:]
    assert (await server.call("/pause?mode=nap", method="POST"))[0] == 400
    await update(server, versions[0], keep_pause=True)
    assert (await server.call(COMPLETIONS, ASKED[0]))[0] == 503
    await post(server, "/resume")
    async with server.open(COMPLETIONS, ENDLESS) as running:
        reading = asyncio.create_task(running.text())
        await update(server, versions[0], abort_all_requests=True)
        assert "aborted the request" in (await reading)[-300:]
    assert await answer(server, ASKED[0]) == await answer(lone[0], ASKED[0])
    await server.until_empty()


def test_the_example_rolls_out_reloads_and_scores(fleet, versions):
    assert len(Path(rollout.__file__).read_text().splitlines()) < 100
    command = [sys.executable, rollout.__file__, fleet.url, versions[1], versions[2], versions[2]]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, changed, same = lines = list(map(json.loads, output.splitlines()))
    nothing = {"logprob_shift": 0, "rerouted": 0}
    assert [line["before"] for line in lines] == [nothing] * 3
    assert min(changed["after"].values()) > 0
    assert (same["after"], same["version"]) == (nothing, changed["version"])
