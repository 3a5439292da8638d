import json
import shutil
import struct

import pytest
import torch

from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.models.packed_file import open_packed
from baton.shared.options import ModelOptions
from tests.support.tiny import make_tiny


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(tiny, tmp_path / "model")


def load(model):
    return ModelPlan(ModelOptions(str(model))).load()


def packed_file(model):
    (path,) = (model.parent / "cache").glob("*.packed")
    return path


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "architecture mamba"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3.self_attn.q_proj.weight"),
        ({"intermediate_size": 64}, r"input_linear.weight has shape \[16, 96, 128\]"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "128"}, "hidden_size must be int"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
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


def test_packed_weights_are_reused_until_the_checkpoint_changes(model):
    first, inode = load(model), packed_file(model).stat().st_ino
    assert load(model).digest == first.digest
    assert packed_file(model).stat().st_ino == inode
    make_tiny("granitemoe", model, seed=1)
    second = load(model)
    assert second.digest != first.digest
    assert not torch.equal(second.decoder.head.shard.data, first.decoder.head.shard.data)


def test_a_copy_of_a_checkpoint_has_the_same_digest(model, tiny):
    assert load(model).digest == load(tiny).digest


@pytest.mark.parametrize("keep", [0, 10, 100_000, -1])
def test_a_damaged_packed_file_is_packed_again(model, keep):
    load(model)
    whole = packed_file(model).read_bytes()
    packed_file(model).write_bytes(whole[:keep])
    load(model)
    assert packed_file(model).read_bytes() == whole


def test_version_1_of_the_packed_file_opens(tmp_path):
    entry = {"dtype": "float32", "shape": [2], "offset": 64}
    index = json.dumps({"stamp": "s", "digest": "d", "tensors": {"w": entry}}).encode()
    header = struct.pack("<8sQQ", b"BATONPAK", 1, 72).ljust(64, b"\0")
    (tmp_path / "file").write_bytes(header + struct.pack("<2f", 1.5, -2) + index)
    assert open_packed(tmp_path / "file", "s").tensors["w"].tolist() == [1.5, -2]


def test_a_cache_folder_that_cannot_be_written_is_named(model, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(model / "config.json" / "cache"))
    with pytest.raises(SetupError, match="BATON_CACHE_DIR"):
        load(model)
