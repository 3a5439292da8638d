import json

import pytest

from baton.shared.errors import SetupError
from baton.shared.models.config import CONFIG_CLASSES, ModelConfig, end_tokens
from baton.shared.models.families import FAMILIES
from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions
from tests.support import saved
from tests.support.saved import Draft
from tests.support.tiny import write_json


def plan(folder):
    return ModelPlan(ModelOptions(str(folder)))


def test_transformers_reads_every_family():
    assert CONFIG_CLASSES.keys() == FAMILIES.keys()


def test_absent_settings_get_the_familys_own_defaults(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "mixtral"})
    config = ModelConfig.read(tmp_path)
    assert config.number("rms_norm_eps") == 1e-5
    assert config.section("rope_parameters").number("rope_theta") == 1e6


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseekv2", "their_own"])
def test_a_checkpoints_code_is_neither_run_nor_asked_about(tmp_path, capsys, model_type):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = {"model_type": model_type, "auto_map": {"AutoConfig": "own.Config"}}
    write_json(tmp_path / "config.json", settings | {"hidden_size": 64})
    assert ModelConfig.read(tmp_path).integer("hidden_size") == 64
    assert not (tmp_path / "ran").exists()
    assert not capsys.readouterr().out


def test_nulls_and_whole_numbers_that_transformers_refuses_are_understood(tmp_path):
    draft = Draft("deepseek_v2")
    draft.config |= {"routed_scaling_factor": 16, "n_shared_experts": None, "use_cache": None}
    moe = plan(draft.save(tmp_path)).full_decoder.layers[1].feed_forward
    assert (moe.router.rule.scale, moe.shared) == (16, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_may_be_saved_by_a_windows_editor(tmp_path, encoding):
    folder = Draft("llama", eos_token_id=9).save(tmp_path, saved.shards)
    for name in ("config.json", "model.safetensors.index.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2)
        (folder / name).write_text(text, encoding, newline="\r\n")
    assert plan(folder).full_decoder.vocabulary == saved.VOCABULARY
    assert end_tokens(folder) == {9}


@pytest.mark.parametrize(
    ("model", "generation", "ends"),
    [(2, [5, 6], {5, 6}), ([2, 3], None, {2, 3}), (None, None, set())],
)
def test_the_generation_configs_end_tokens_replace_the_models(tmp_path, model, generation, ends):
    write_json(tmp_path / "config.json", {"model_type": "llama", "eos_token_id": model})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": generation})
    assert end_tokens(tmp_path) == ends


def test_a_setting_that_transformers_passes_over_is_warned_of_once(tmp_path, caplog):
    plan(Draft("deepseek_v2", norm_topk_prob=True, first_k_dense_replace=0).save(tmp_path))
    assert caplog.text.count("norm_topk_prob is taken to be False") == 1


@pytest.mark.parametrize(
    ("arch", "change", "named"),
    [
        ("llama", {"model_type": None}, "lacks model_type"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling must be dict"),
        ("llama", {"rope_parameters": 4}, "rope_parameters must be dict"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor must be above 0"),
        ("llama", {"rope_theta": "1e6"}, "rope_theta must be float"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"num_attention_heads": 3}, "number of attention heads"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings must be bool"),
        ("llama", {"torch_dtype": "bf16"}, "bf16"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_moe", {"num_experts": "8"}, "num_experts must be int"),
        ("deepseek_v32", {"first_k_dense_replace": "1"}, "first_k_dense_replace must be int"),
    ],
)
def test_a_bad_setting_is_named_in_one_line(tmp_path, arch, change, named):
    draft = Draft(arch)
    draft.config |= change
    with pytest.raises(SetupError, match=named) as raised:
        plan(draft.save(tmp_path))
    assert "\n" not in str(raised.value)
