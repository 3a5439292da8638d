import os
import subprocess
import sys

import pytest

from baton.cli.main import build_parser
from baton.flags.engine_flags import worker_options
from baton.flags.parsing import normalize
from baton.shared.options import TransferOptions
from tests.support.servers import CHAT, run_baton


def options(*words):
    return worker_options(build_parser().parse_args(normalize(["serve", *words])))


def test_every_spelling_of_a_flag_means_the_same():
    extra = '"kv_connector_extra_config": {"lease_seconds": "5"}'
    spaced = options(
        "m", "--max-model-len", "64", "--kv-transfer-config", f'{{"kv_role": "kv_both", {extra}}}'
    )
    assert spaced.transfer == TransferOptions("kv_both", lease_seconds=5)
    assert spaced == options(
        "--model=m",
        "--max_model_len=64",
        *("--kv_transfer_config.kv_role", "kv_both"),
        "--kv-transfer-config.kv_connector_extra_config.lease_seconds=5",
    )


def test_every_familys_name_for_mtp_loads_the_layer():
    for method in ("mtp", "deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"):
        given = options("m", f"--speculative-config.method={method}")
        assert given == options("m", "--speculative-config.method=mtp")


def test_the_environment_gives_the_default_prefill_batch(monkeypatch):
    monkeypatch.setenv("MAX_PREFILL_NUM", "3")
    assert options("m").limits.prompts == 3
    assert options("m", "--max-prefill-batch", "5").limits.prompts == 5


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("serve m --no-such-flag", "--no-such-flag"),
        ("serve m --block-size 0", "--block-size"),
        ("serve m --kv-transfer-config {", "--kv-transfer-config"),
        ("serve m --kv-transfer-config.kv_role=kv_both --kv-transfer-config.rank=1", "rank"),
        ("serve m -tp 0", "--tensor-parallel-size"),
        ("serve m -tp 2 --additional-config.expert_tensor_parallel_size=1", "--enable-expert"),
        ("serve m --additional-config.ascend_scheduler_config.enabled=true", "ascend_scheduler"),
        ("serve m -tp 2 --enable-eplb", "--enable-expert-parallel"),
        ("serve m -tp 2 -ep --eplb-config.window_size=3", "--enable-eplb"),
        ("serve m -tp 2 -ep --enable-eplb --eplb-config.windows=3", "windows"),
        ("up m --distributed-executor-backend external_launcher", "baton serve"),
        ("serve", "Name a model"),
        ("up ./no/such/folder --port 0", "./no/such/folder"),
        ("up not/a/hub/id --port 0", "not/a/hub/id"),
        ("up m --prefill-args --bogus", "--bogus"),
        ("router --decoder-hosts a b --decoder-ports 1 2 3", "--decoder-ports"),
        ("bench serve --goodput speed:1", "--goodput"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(words, named):
    done = run_baton(*words.split(), env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode != 0
    assert named in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


async def test_vllm_flags_take_effect_or_say_what_they_map_to(servers, tiny):
    worker = servers.start(
        *("serve", tiny, "--served-model-name", "a", "b", "--no-enable-prefix-caching"),
        *("--trust-remote-code", "--compilation_config", 0, "--gpu_memory_utilization=0.5"),
        *("--kv-transfer-config", '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'),
        *("--chat-template", "{{ messages[0].content }}"),
    )
    assert [card["id"] for card in (await worker.ok("/v1/models"))["data"]] == ["a", "b"]
    body = {"model": "b", "messages": [{"role": "user", "content": " one" * 40}], "max_tokens": 1}
    for _ in range(2):
        usage = (await worker.ok(CHAT, body))["usage"]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (40, 0)
    for said in ("ZeroMQ", "eager", "no remote code", "main memory"):
        assert said in worker.log


async def test_the_seed_flag_makes_launches_repeatable(servers, tiny):
    first, second = (servers.start("serve", tiny, "--seed", 1) for _ in range(2))
    assert await first.choices([5], temperature=1) == await second.choices([5], temperature=1)


def test_the_router_and_the_launcher_load_no_torch():
    code = "import sys, baton.cli.main; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
