import json
import shutil

import pytest

from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(tiny, tmp_path / "model")


def load(model):
    return ModelPlan(ModelOptions(str(model))).load()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "architecture mamba"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3.self_attn.q_proj.weight"),
        ({"intermediate_size": 64}, r"input_linear.weight has shape \[16, 96, 128\]"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "128"}, "hidden_size must be int"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
    ],
)
def test_a_bad_checkpoint_is_named_before_any_packing(model, change, named):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(SetupError, match=named):
        load(model)
    assert not (model.parent / "cache").exists()


def test_a_cut_shard_is_named(model):
    shard = model / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(SetupError, match=shard.name):
        load(model)


def test_a_cache_folder_that_cannot_be_written_is_named(model, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(model / "config.json" / "cache"))
    with pytest.raises(SetupError, match="BATON_CACHE_DIR"):
        load(model)
