"""The flags that change where a model's files come from, or what they say."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from baton import LLM, SamplingParams
from baton.shared.models.hub import locate
from baton.shared.models.hub_view import HubView
from baton.shared.models.overrides import overridden
from tests.support.hub import COMMIT, local_hub
from tests.support.tiny import make_tiny

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
ROPE = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}


def run(model, **arguments):
    """Returns an answer's logprob, and the fingerprint's parts."""
    with LLM(model, **arguments) as llm:
        (output,) = llm.generate("One two three four", GREEDY, use_tqdm=False)
        return output.outputs[0].cumulative_logprob, llm._background.core.identity.parts


def differing(one, other):
    return {name for name in one if one[name] != other[name]}


def test_overrides_equal_an_edited_config_and_share_no_weights(tiny_of, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    changes = {"rope_scaling": ROPE, "num_experts_per_tok": 1}
    plain, parts = run(model := tiny_of("mixtral"))
    changed, changed_parts = run(model, hf_overrides=changes)
    assert len(list(tmp_path.glob("*.packed"))) == 2
    assert differing(parts, changed_parts) == {"weights"}
    assert plain != changed == run(make_tiny("mixtral", tmp_path / "edited", **changes))[0]


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"a": {"b": 1}}, {"a": {"c": 2}}, {"a": {"c": 2}}),
        (
            {"text_config": {"a": 1, "rope_scaling": {"b": 1}}},
            {"text_config": {"rope_parameters": {"c": 2}}},
            {"text_config": {"a": 1, "rope_parameters": {"b": 1, "c": 2}}},
        ),
        (
            {"rope_parameters": {"rope_theta": 5, "a": 1}},
            {"rope_scaling": {"b": 2}},
            {"rope_scaling": {"rope_theta": 5, "b": 2}},
        ),
        (
            {"rope_parameters": {"rope_theta": 5}},
            {"rope_theta": 6},
            {"rope_parameters": {"rope_theta": 6}, "rope_theta": 6},
        ),
        ({"dtype": "float32"}, {"torch_dtype": "bfloat16"}, {"torch_dtype": "bfloat16"}),
    ],
)
def test_an_override_beats_every_spelling_in_the_file(config, overrides, expected):
    assert overridden(config, overrides) == expected


def test_another_tokenizer_brings_its_template_which_takes_the_defaults(tiny, tmp_path):
    shutil.copy(Path(tiny, "tokenizer.json"), tmp_path)
    template = "{{ greeting }} {{ messages[0].content }}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    parts, talk = [], [{"role": "user", "content": "Ada"}]
    for word in ("Hello", "Bye"):
        defaults = {"greeting": word}
        with LLM(tiny, tokenizer=tmp_path, default_chat_template_kwargs=defaults) as llm:
            assert llm.chat(talk, GREEDY, False)[0].prompt == f"{word} Ada"
            own = llm.chat(talk, GREEDY, False, chat_template_kwargs={"greeting": "Hi"})
            assert own[0].prompt == "Hi Ada"
            parts.append(llm._background.core.identity.parts)
    assert differing(*parts) == {"chat template"}
    with pytest.raises(ValueError, match="default-chat-template-kwargs"):
        LLM(tiny, default_chat_template_kwargs={"tokenize": True})


def test_max_logprobs_lowers_the_limit(tiny):
    with LLM(tiny, max_logprobs=1) as llm:
        llm.generate("a", GREEDY, use_tqdm=False)
        with pytest.raises(ValueError, match="max-logprobs is 1"):
            llm.generate("a", SamplingParams(logprobs=2), use_tqdm=False)


def test_a_gated_revision_is_kept_in_the_download_folder_and_found_there_again(tmp_path):
    names = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    view = HubView("v2", str(tmp_path), "hf_gated")
    code = f"from {locate.__module__} import *; print(locate('a/b', hub={view!r}))"
    with local_hub({"a/b": dict.fromkeys(names, "{}")}, view.token) as address:
        environment = os.environ | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"}
        environment |= {"HF_HOME": str(tmp_path / "home")}
        first = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    repository = tmp_path / "models--a--b"
    assert Path(first.strip()) == repository / "snapshots" / COMMIT
    assert [ref.name for ref in (repository / "refs").iterdir()] == ["v2"]
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == first
    )
