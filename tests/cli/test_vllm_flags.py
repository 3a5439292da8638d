"""The table of vLLM's flags, and vLLM's ways of spelling them."""

import logging

import pytest

from baton.cli import server_flags
from baton.cli.main import build_parser, parse_command_line
from baton.flags import engine_flags
from baton.flags.vllm_rules import UnsupportedError
from baton.flags.vllm_table import BENCH_SERVE, SERVE
from baton.offline.arguments import options_of
from baton.shared.errors import SetupError
from baton.shared.kv.sizing import Footprint, size_pool
from tests.released.surface import flags
from tests.support import vllm_page
from tests.support.servers import run_baton

PARSER = build_parser()
TABLES = {"serve": SERVE, "bench serve": BENCH_SERVE}


def parse(line):
    return parse_command_line(line.split(), PARSER)


def options(line):
    return engine_flags.worker_options(parse(f"serve {line}"))


def uses(rule):
    """Yields words that ask for what a rule is about."""
    if rule.nargs == 0:
        yield rule.flag
    for value in rule.only or ["7"] * (rule.nargs != 0):
        yield f"{rule.flag}={value}"


def test_the_docs_list_the_table():
    assert vllm_page.PAGE.read_text() == vllm_page.up_to_date(), vllm_page.__doc__


@pytest.mark.parametrize("command", TABLES)
def test_what_is_listed_as_implemented_is_a_flag_of_batons_own(command):
    table = TABLES[command]
    defined = {line.split()[0] for line in flags()[f"baton {command}"]}
    for flag in table.implemented.split():
        assert flag in defined and not table.is_foreign(flag[2:]), flag


@pytest.mark.parametrize("command", TABLES)
def test_every_other_flag_is_refused_or_logged_by_name(command, caplog):
    table = TABLES[command]
    caplog.set_level(logging.INFO)
    for rule in (rule for rules in table.rules.values() for rule in rules):
        harmless = [f"{rule.flag}={value}" for value in rule.unless]
        if rule.refuses:
            harmless += [rule.flag.replace("--", "--no-")] * (rule.nargs == 0)
            for words in uses(rule):
                with pytest.raises(UnsupportedError, match=f"^{rule.flag} ") as refusal:
                    table.sift(parse(f"{command} {words}"))
                assert rule.reason in str(refusal.value)
        for words in harmless if rule.refuses else uses(rule):
            caplog.clear()
            table.sift(given := parse(f"{command} {words}"))
            table.log_unused(given)
            (line,) = caplog.messages
            assert words.partition("=")[0] in line


def test_flags_without_effect_change_no_option():
    base = "m --kv-transfer-config.kv_role=kv_both --spec-method mtp -tp 2 -ep --enable-eplb"
    base += " --dtype bfloat16"
    rules = [rule for each in SERVE.rules.values() for rule in each if not rule.refuses]
    words = " ".join(words for rule in rules for words in uses(rule))
    assert options(f"{base} {words}") == options(base)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 32k", "--max-model-len 32000"),
        ("--max-model-len 32K", "--max-model-len 32768"),
        ("--max-num-batched-tokens 8.2k", "--max-num-batched-tokens 8200"),
        ("--max-model-len auto", ""),
        ("--max-model-len -1", ""),
        ("--tensor-parallel 2 --kv_cache_memory=1G", "-tp 2 --kv-cache-memory-bytes 1G"),
        ("--hf-token", ""),
        ("--dtype half", "--dtype bfloat16"),
        ("--dtype float", "--dtype float32"),
        ("-ep --no-enable-expert-parallel --no-enforce-eager -O3 -cc.mode=0 -pp 1 -dpl 1", ""),
        ("--spec-method ngram --spec-tokens 3", "-sc.method ngram -sc.num_speculative_tokens=3"),
        ("--spec-model a/b", "-sc.method gemma4_mtp -sc.model a/b"),
        ("-sc.model [ngram]", "-sc.method ngram"),
        ("--max-num-queued-reqs 130", "--max-queued-requests 2"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        ("--hf-overrides.a+ b,c", '--hf-overrides {"a":["b","c"]}'),
    ],
)
def test_two_spellings_mean_the_same(theirs, ours):
    assert options(f"m {theirs}") == options(f"m {ours}")


def test_only_an_unambiguous_beginning_of_vllms_flags_stands_for_one():
    assert parse("up m --decode 3").decode == 3  # It also begins --decode-context-parallel-size.
    assert parse("bench serve --max-conc 3").max_concurrency == 3
    for words in ("--max-num 3", "--kernels-x 3", "--hang-time 3"):
        with pytest.raises(SetupError, match="unrecognized"):
            parse(f"serve m {words}")


def test_the_token_for_the_hub_is_kept_out_of_sight():
    found = options("m --hf-token hf_secret")
    assert found.model.hub_token == "hf_secret" and "hf_secret" not in repr(found)


def test_a_pool_can_be_sized_in_bytes():
    model = Footprint(1 << 34, True, 0, token_bytes=1024, context=1 << 20)
    assert size_pool(options("m --kv-cache-memory-bytes 1G").cache, model).slots == 1 << 20


def test_llm_follows_the_same_table(caplog):
    caplog.set_level(logging.INFO)
    theirs = {"swap_space": 4, "compilation_config": object(), "cpu_offload_gb": 0.0}
    theirs |= {"enable_lora": False, "limit_mm_per_prompt": {"image": 0}, "max_model_len": -1}
    assert options_of("m", theirs) == options("m")
    assert "--swap-space" in caplog.text
    with pytest.raises(SetupError, match=r"^pipeline_parallel_size is not supported"):
        options_of("m", {"pipeline_parallel_size": 2})


def test_the_command_line_beats_a_config_file(tmp_path):
    (file := tmp_path / "flags.yaml").write_bytes(
        b"\xef\xbb\xbfmodel: theirs\r\nmax_model_len: 2k\r\nkv-cache-dtype: fp8\r\nseed:\r\n"
        b"enable-prefix-caching: false\r\nserved-model-name: [a, b]\r\napi-key: [c, 5]\r\n"
        b"speculative-config:\r\n  method: ngram\r\n"
    )
    rest = (
        "--max-model-len 2000 --no-enable-prefix-caching --served-model-name a b -sc.method ngram"
    )
    assert options(f"--config {file} --kv-cache-dtype auto") == options(f"theirs {rest}")
    assert options(f"m --kv-cache-dtype auto --config={file}") == options(f"m {rest}")
    assert parse(f"serve --config {file}").api_key == ["c", "5"]
    with pytest.raises(UnsupportedError, match="--kv-cache-dtype fp8"):
        options(f"--config {file}")


@pytest.mark.parametrize(
    ("text", "words"), [("port: 1\napi-key: secret: x\n", "line 2"), ("- secret", "must map")]
)
def test_a_bad_config_file_is_named_and_not_quoted(tmp_path, text, words):
    (file := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(SetupError, match=words) as error:
        parse(f"serve --config {file}")
    assert "secret" not in str(error.value).replace(str(file), "")


def test_a_model_after_the_key_is_no_key():
    for line, keys in ("up --api-key a m", ("a",)), ("up m --api-key a b", ("a", "b")):
        given = parse(line)
        assert (given.model_tag, server_flags.http_options(given).access.api_keys) == ("m", keys)


def test_the_bare_command_shows_its_help():
    done = run_baton()
    assert (done.returncode, "run-batch" in done.stdout) == (0, True)
