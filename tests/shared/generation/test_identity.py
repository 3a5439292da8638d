"""The fingerprint changes with all that decides an answer's bits, and with nothing else."""

import json
import shutil
from pathlib import Path

import pytest

from baton.shared.engine import numerics
from baton.shared.protocol.routed import KV_PARTS, kv_half
from tests.support.engines import LocalLLM


def identity_of(model, **settings):
    with LocalLLM(str(model), **settings) as llm:
        return llm._background.core.identity


@pytest.fixture(scope="module")
def usual(tiny):
    return identity_of(tiny)


def assert_differs_in(identity, usual, *names):
    assert {name for name, value in usual.parts.items() if identity.parts[name] != value} == {
        *names
    }
    assert identity.fingerprint != usual.fingerprint
    same_kv = kv_half(identity.fingerprint) == kv_half(usual.fingerprint)
    assert same_kv == set(names).isdisjoint(KV_PARTS)


def test_the_folder_its_formatting_and_the_arrangement_of_the_work_change_nothing(
    tiny, usual, tmp_path
):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        content = json.dumps(json.loads((copy / file).read_bytes()), indent=3)
        (copy / file).write_text(content + "\n", newline="\r\n")
    identity = identity_of(
        copy,
        served_model_name="another",
        threads=3,
        block_size=5,
        max_num_batched_tokens=23,
        max_model_len=500,
        enable_prefix_caching=False,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2},
        override_generation_config={"top_p": 1},  # which it is anyway
    )
    assert identity.fingerprint == usual.fingerprint


@pytest.mark.slow
def test_mtp_changes_nothing(tiny_of):
    model, mtp = tiny_of("deepseek_v3"), {"method": "mtp", "num_speculative_tokens": 1}
    assert identity_of(model, speculative_config=mtp) == identity_of(model)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"quantization": "w8a8"}, ["precision"]),
        ({"tool_call_parser": "deepseek_v3"}, ["tool format"]),
        ({"kernels": "torch"}, ["kernels"]),
        ({"chat_template": "{{ messages[0].content }}"}, ["chat template"]),
        (
            {"override_generation_config": {"top_k": 3}, "reasoning_parser": "deepseek_r1"},
            ["sampling defaults", "reasoning parser"],
        ),
    ],
)
def test_a_flag_that_changes_answers_is_named(tiny, usual, settings, names):
    assert_differs_in(identity_of(tiny, **settings), usual, *names)


def test_other_numerics_are_other_kernels(tiny, usual, monkeypatch):
    monkeypatch.setattr(numerics, "VERSION", numerics.VERSION + 1)
    assert_differs_in(identity_of(tiny), usual, "kernels")


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("config.json", lambda config: config.update(rms_norm_eps=0.1), "weights"),
        ("tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop(), "tokenizer"),
        (
            "generation_config.json",
            lambda config: config.update(eos_token_id=[2, 77]),
            "end tokens",
        ),
    ],
)
def test_a_file_that_changes_answers_is_named(tiny, usual, tmp_path, file, change, name):
    path = Path(shutil.copytree(tiny, tmp_path / "copy"), file)
    change(content := json.loads(path.read_bytes()) if path.exists() else {})
    path.write_text(json.dumps(content))
    assert_differs_in(identity_of(path.parent), usual, name)
