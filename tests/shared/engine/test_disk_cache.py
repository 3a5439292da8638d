"""A prefix that was computed once is read from the disk, by any worker and with the same bits."""

import asyncio
import os
import resource
import shutil
import stat
import threading

import pytest

from baton.shared.kv.entry_folder import DamagedEntryError, EntryFolder
from baton.shared.kv.pool import checkpoint_of
from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.sameness import SMALL_VOCABULARY
from tests.support.servers import wait_for

COMPUTED, LOADED = "baton:prefill_computed_tokens_total", "baton:disk_cache_loaded_tokens_total"
PROMPT = random_tokens(300, end=2000)


@pytest.fixture(scope="module")
def model(tiny_of):
    return tiny_of("granitemoe", **SMALL_VOCABULARY)


def launch(model, folder, *prompts, **settings):
    """Returns the last prompt's answer, and how many of its tokens were computed."""
    with LocalLLM(model, prefix_cache_dir=folder, **settings) as llm:
        for prompt in prompts or [PROMPT]:
            before = llm.metric(COMPUTED)
            answer = llm.answer(prompt, greedy(30))
        return answer, llm.metric(COMPUTED) - before


def files(folder):
    """Those of a prompt's first tokens come first."""
    return sorted(folder.glob("*/*"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        ("granitemoe", {"kv_cache_dtype": "int8"}),
        ("qwen3_5_moe_text", {"speculative_config": {"method": "mtp"}}),
        ("gpt_oss", {}),
        ("deepseek_v4", {}),
        ("mistral", {}),
    ],
)
def test_after_a_restart_with_other_blocks(tiny_of, tmp_path, arch, settings):
    window = {"sliding_window": 32} if arch == "mistral" else {}
    model, kept = tiny_of(arch, **SMALL_VOCABULARY, **window), 256 if arch == "granitemoe" else 288
    answer, computed = launch(model, tmp_path, **settings)
    assert computed == 300
    assert launch(model, tmp_path, block_size=48, **settings) == (answer, 300 - kept)
    # The memory has the beginning this time, up to the middle of a chunk.
    shorter = PROMPT[:290] if arch == "gpt_oss" else PROMPT[:50]
    again, computed = launch(model, tmp_path, shorter, PROMPT, **settings)
    assert again == answer and computed <= 300 - kept


@pytest.mark.parametrize("arch", ["qwen3_5_moe_text", "gpt_oss"])
def test_state_is_saved_where_two_prompts_part(tiny_of, tmp_path, arch):
    model = tiny_of(arch, **SMALL_VOCABULARY)
    for user, expected in enumerate([300, 300, 108]):
        prompt = PROMPT[:200] + random_tokens(100, user, end=2000)
        answer, computed = launch(model, tmp_path, prompt)
        assert computed == expected
    assert answer == launch(model, None, prompt)[0]


def test_an_evicted_conversation_is_read_with_its_answer(model, tmp_path):
    answer, _ = launch(model, None)
    turn, other = PROMPT + [each.token for each in answer] + [7] * 20, random_tokens(340, end=2000)
    found = launch(model, tmp_path, PROMPT, other, turn, num_gpu_blocks_override=25)
    assert found == (launch(model, None, turn)[0], 350 - 320)


def flip_a_bit(file, others):
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)


DAMAGES = {
    "a bit": flip_a_bit,
    "cut short": lambda file, _: os.truncate(file, 1000),
    "empty": lambda file, _: os.truncate(file, 0),
    "another's contents": lambda file, others: shutil.copyfile(others[0], file),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_entries_are_computed_and_written_again(model, tmp_path, caplog, damage):
    answer, _ = launch(model, tmp_path)
    for file in (found := files(tmp_path))[2:4]:
        DAMAGES[damage](file, found)
    assert launch(model, tmp_path) == (answer, 300 - 128)
    assert "The prefix cache drops" in caplog.text
    assert launch(model, tmp_path) == (answer, 300 - 256)


@pytest.mark.parametrize("arch", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_damaged_state_costs_only_recomputation(tiny_of, tmp_path, arch):
    model = tiny_of(arch, **SMALL_VOCABULARY)
    answer, _ = launch(model, tmp_path)
    flip_a_bit(files(tmp_path)[-1], [])
    assert launch(model, tmp_path) == (answer, 300)
    assert launch(model, tmp_path) == (answer, 300 - checkpoint_of(300))


def test_other_weights_precisions_and_salts_find_nothing(tiny_of, model, tmp_path):
    launch(model, tmp_path)
    assert launch(tiny_of("granitemoe", seed=1, **SMALL_VOCABULARY), tmp_path)[1] == 300
    assert launch(model, tmp_path, dtype="bfloat16")[1] == 300
    with LocalLLM(model, prefix_cache_dir=tmp_path) as llm:
        llm.generate({"prompt_token_ids": PROMPT, "cache_salt": "a"}, greedy(1), use_tqdm=False)
        assert llm.metric(LOADED) == 0
    assert launch(model, tmp_path)[1] == 44


def test_a_full_folder_keeps_the_beginning_of_the_latest_prompt(model, tmp_path):
    launch(model, tmp_path, random_tokens(70, end=2000))
    (old,) = files(tmp_path)
    shutil.copy2(old, old.with_name("crashed.part"))
    limit = 3.5 * old.stat().st_size
    launch(model, tmp_path, prefix_cache_disk_size=f"{limit / 1024}K")
    assert sum(file.stat().st_size for file in files(tmp_path)) <= limit and not old.exists()
    assert launch(model, tmp_path)[1] == 300 - 128


async def test_a_disk_that_takes_no_more_harms_no_request(servers, model, tmp_path):
    server = servers.start("serve", model, "--prefix-cache-dir", tmp_path / "kv")
    expected = await server.choices(PROMPT, cache_salt="before")
    await server.until_empty()
    before = files(tmp_path / "kv")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    assert await server.choices(PROMPT) == expected
    await server.until_empty()
    assert server.log.count("cannot write") == 1 and files(tmp_path / "kv") == before


def test_a_disk_that_hangs_keeps_no_blocks_from_a_request(model, tmp_path, monkeypatch):
    mended = threading.Event()
    monkeypatch.setattr(EntryFolder, "write", lambda *_: mended.wait())
    with LocalLLM(model, prefix_cache_dir=tmp_path, num_gpu_blocks_override=25) as llm:
        try:
            for seed in range(3):
                llm.generate([random_tokens(300, seed, end=2000)], greedy(2), use_tqdm=False)
        finally:
            mended.set()
        wait_for(lambda: llm.engine.kv_usage == 0)


def test_the_folder_is_private(model, tmp_path):
    launch(model, tmp_path)
    (folder,) = tmp_path.iterdir()
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, *files(tmp_path))} == {
        0o700,
        0o600,
    }
    folder.chmod(0o755)
    with pytest.raises(ValueError, match="only you can open"):
        launch(model, tmp_path)


def test_a_removed_folder_is_made_again_but_an_open_one_is_not_used(tmp_path):
    folder, piece = EntryFolder(tmp_path / "kv", 1 << 20), memoryview(b"keys")
    shutil.rmtree(tmp_path / "kv")
    assert folder.write(b"a", [piece], 0)
    assert list(map(bytes, folder.read(b"a", [4]))) == [b"keys"]
    folder.path.chmod(0o777)
    assert not folder.write(b"b", [piece], 0)
    with pytest.raises(DamagedEntryError, match="only you can open"):
        next(folder.read(b"a", [4]))


async def test_two_launches_share_a_folder_and_the_router_counts_it(servers, tiny_of, tmp_path):
    model, shared = tiny_of("gpt_oss", **SMALL_VOCABULARY), ("--prefix-cache-dir", tmp_path / "kv")
    lone = servers.start("serve", model, *shared, "-tp", 2, "--block-size", 5)
    fleet = servers.start("up", model, *shared, "--split-threshold", 100)
    expected, other = await lone.choices(PROMPT), random_tokens(400, end=2000)
    await lone.until_empty()
    assert await fleet.choices(PROMPT) == expected
    assert await fleet.worker("decode").metric(LOADED) == 288
    assert await fleet.metric("baton:kv_received_tokens_total") == 0
    # With much that is new, prefill reads the beginning and hands everything off.
    longer = await fleet.choices(PROMPT + other)
    assert await fleet.worker("prefill").metric(COMPUTED) == 700 - 288
    await fleet.until_empty()
    assert await lone.choices(PROMPT + other) == longer
    assert await lone.metric(COMPUTED) == 300 + 700 - checkpoint_of(700)
    first, second = await asyncio.gather(lone.choices(other), fleet.choices(other))
    assert first == second
