"""A launch keeps the model that it started with, whatever happens to the checkpoint's folder."""

import json
import os
import shutil
import signal
import tempfile

import pytest

from baton.sampling_params import SamplingParams, StructuredOutputsParams
from baton.shared.errors import SetupError
from baton.shared.models.launch import LaunchFolder, keeping_models
from baton.shared.models.loader import ModelPlan
from baton.shared.models.packed_cache import cached_files
from baton.shared.options import ModelOptions
from tests.released.packed import copy_checkpoint
from tests.support.engines import LocalLLM
from tests.support.packed import change_weights, flip_bit, load
from tests.support.servers import CHAT, wait_for

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path, cache):
    return copy_checkpoint("granitemoe", tmp_path / "model")


def edit_config(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))


def spoil_every_file(model):
    for file in model.iterdir():
        file.write_text("{")


@pytest.mark.parametrize("change", [change_weights, edit_config, spoil_every_file, shutil.rmtree])
def test_a_launchs_later_worker_loads_what_the_first_did(model, change):
    tokenizer = (model / "tokenizer.json").read_bytes()
    with keeping_models():
        first = load(model)
        change(model)
        plan = ModelPlan(ModelOptions(str(model)))
        second = plan.load()
        assert (plan.snapshot.folder / "tokenizer.json").read_bytes() == tokenizer
    assert (second.digest, len(second.decoder.layers)) == (first.digest, 2)
    assert second.decoder.head.shard.encoded[0].equal(first.decoder.head.shard.encoded[0])


def test_a_launch_keeps_its_commit_when_the_hubs_cache_moves_on(tmp_path, cache, monkeypatch):
    repository = tmp_path / "hub" / "models--some--model"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(commit):
        for name in ("refs", "snapshots"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        folder = copy_checkpoint("granitemoe", repository / "snapshots" / commit)
        (folder / "tokenizer_config.json").write_text("{}")
        return folder

    old = publish("a" * 40)
    with keeping_models():
        digest = load("some/model").digest
        change_weights(publish("b" * 40))
        shutil.rmtree(old)
        assert load("some/model").digest == digest
    assert load("some/model").digest != digest


def test_a_damaged_file_is_packed_again_only_from_the_launchs_own_weights(model, cache):
    saved = shutil.copytree(model, model.with_name("saved"))
    with keeping_models():
        digest, (file,) = load(model).digest, cache.glob("*.packed")
        whole = file.read_bytes()
        flip_bit(file, 1000)
        change_weights(model)
        with pytest.raises(SetupError, match="has changed since this launch started"):
            load(model)
        shutil.copytree(saved, model, dirs_exist_ok=True)
        assert load(model).digest == digest
    assert file.read_bytes() == whole


def test_a_launch_holds_its_file_while_it_has_no_worker(model, cache):
    with keeping_models():
        load(model)
        wait_for(lambda: cached_files(cache)[0].in_use, 60)
        assert not cached_files(cache)[0].remove()
    assert cached_files(cache)[0].remove()


def test_a_launch_goes_on_holding_when_a_snapshot_is_removed_under_it(model, cache, monkeypatch):
    with keeping_models():
        (retired := LaunchFolder.inherited().path / "retired").mkdir()

        def scandir(path, real=os.scandir):
            if path in (retired, str(retired)) and retired.exists():
                retired.rmdir()
            return real(path)

        monkeypatch.setattr(os, "scandir", scandir)
        wait_for(lambda: not retired.exists(), 60)
        load(model)
        wait_for(lambda: cached_files(cache)[0].in_use, 10)


def test_a_folder_goes_with_its_launch_or_else_with_the_next_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    running = LaunchFolder.create()
    (killed := tmp_path / "baton-launch-killed").mkdir()
    for folder in (running.path, killed):
        os.utime(folder, (0, 0))
    LaunchFolder.create()
    assert list(tmp_path.iterdir()) == [running.path]


def test_an_error_names_the_users_file_and_not_its_copy(model):
    (model / "generation_config.json").write_text("{")
    with pytest.raises(Exception, match=str(model / "generation_config.json")):
        LocalLLM(str(model))


def test_a_running_engine_never_reads_its_folder_again(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    llm = LocalLLM(str(model))
    shutil.rmtree(model)
    choice = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(max_tokens=20, structured_outputs=choice)
    (reply,) = llm.chat(QUESTION, params, use_tqdm=False, chat_template="{{ messages[0].content }}")
    assert reply.outputs[0].text in ("yes", "no")
    assert llm.get_tokenizer().decode(reply.prompt_token_ids) == QUESTION[0]["content"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_restarted_workers_answer_as_before(servers, tiny, tiny_of, tmp_path, cache, ranks):
    model = shutil.copytree(tiny, tmp_path / "model")
    (template := tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }} A:")
    (model / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 6}')
    flags = "--chat-template", template, "--generation-config", model, "-tp", ranks
    fleet = servers.start("up", model, *flags)

    async def answer():
        body = {"messages": QUESTION, "logprobs": True, "return_token_ids": True}
        reply = await fleet.ok(CHAT, body)
        return reply["choices"], reply["system_fingerprint"]

    before, pids = await answer(), {worker["pid"] for worker in fleet.workers()}
    packings = fleet.log.count("weights, once")
    shutil.copytree(tiny_of("granitemoe", seed=1), model, dirs_exist_ok=True)
    template.write_text("{{ messages[0].content }}")
    (model / "tokenizer.json").unlink()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    load(model)  # Another launch on the same folder removes whatever it has superseded.
    for file in cached_files(cache):
        file.remove()

    wait_for(lambda: all(w["healthy"] and w["pid"] not in pids for w in fleet.workers()))
    assert await answer() == before
    assert fleet.log.count("weights, once") == packings
