import fractions
import shutil

import msgspec
import pytest
import torch

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint, CheckpointIndex
from tests.support import saved
from tests.support.saved import Draft
from tests.support.tiny import write_json

LAYER = "model.layers.0"
NORM = f"{LAYER}.input_layernorm"


def test_an_index_makes_a_checkpoint_without_its_files(tmp_path):
    folder = Draft("granitemoe").save(tmp_path / "model")
    stored = msgspec.json.encode(Checkpoint(folder).index)
    shutil.rmtree(folder)
    again = Checkpoint(folder, msgspec.json.decode(stored, type=CheckpointIndex))
    assert again.shape(f"{LAYER}.mlp.experts.7.up_proj.weight") == (48, 32)
    assert [file.name for file in again.files] == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "contents", "named"),
    [
        ("weights.gguf", b"", "has no weights"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("pytorch_model.bin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("pytorch_model.bin", b"", "pytorch_model.bin: it is cut short"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": []}}', "no file inside"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "no file inside"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "b.safetensors"}}', "b.safet"),
    ],
)
def test_unusable_weight_files_are_named(tmp_path, name, contents, named):
    write_json(tmp_path / "config.json", {})
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(SetupError, match=named):
        Checkpoint(tmp_path)


def test_a_bin_file_may_build_no_objects(tmp_path):
    draft = Draft("llama")
    draft.tensors["ratio"] = fractions.Fraction(1, 2)
    with pytest.raises(SetupError, match="holds more than tensors"):
        Checkpoint(draft.save(tmp_path, saved.one_bin))


def fused_fp8(folder, width):
    draft, name = Draft("qwen3_moe"), f"{LAYER}.mlp.experts.gate_up_proj"
    draft.tensors = {
        name: torch.zeros(3, 2 * width, 128).to(torch.float8_e4m3fn),
        f"{name}_scale_inv": torch.arange(6.0).view(3, 2, 1),
    }
    return Checkpoint(draft.save(folder))


def test_fused_fp8_scales_are_split_unless_a_block_spans_both_matrices(tmp_path):
    scales = f"{LAYER}.mlp.experts.1.up_proj.weight_scale_inv"
    assert fused_fp8(tmp_path, 128).tensor(scales, 1, 1).read() == 3
    with pytest.raises(SetupError, match="span the gate and the up matrix"):
        fused_fp8(tmp_path, 96)


def smoothed_export(folder, quantized):
    draft = Draft("llama")
    for norm in (NORM, "model.norm"):
        draft.tensors[f"{norm}.weight"] = torch.full([32], 1.0)
        draft.tensors[f"{norm}.module.weight"] = torch.full([32], 2.0)
        draft.tensors[f"{norm}.module.bias"] = torch.full([32], 3.0)
    for letter in quantized:
        name = f"{LAYER}.self_attn.{letter}_proj.weight"
        draft.tensors[name] = draft.tensors[name].to(torch.int8)
    write_json(folder / "quant_model_description.json", {})
    return Checkpoint(draft.save(folder))


def test_a_smoothed_norm_serves_quantised_layers_and_the_original_serves_the_others(tmp_path):
    checkpoint = smoothed_export(tmp_path, "qkv")
    names = f"{NORM}.weight", f"{NORM}.bias", "model.norm.weight"
    assert [checkpoint.tensor(name, 32).read()[0] for name in names] == [2, 3, 1]
    assert "model.norm.bias" not in checkpoint


def test_a_norm_that_would_need_both_weights_is_named(tmp_path):
    with pytest.raises(SetupError, match=f"{NORM} has an original and a smoothed weight"):
        smoothed_export(tmp_path, "qk")
