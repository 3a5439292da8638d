"""A GGUF file that is damaged, or that Baton would get wrong, is refused before any long work."""

import copy
import random
import struct

import numpy as np
import pytest

from baton.shared.errors import SetupError
from baton.shared.models.gguf.container import Container
from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions
from tests.support.gguf_files import TinyModel, write_file

VECTOR = np.ones(128, np.float32)


@pytest.fixture(scope="module")
def model():
    return TinyModel.of("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def contents(model, tmp_path_factory):
    return model.write(tmp_path_factory.mktemp("gguf") / "a.gguf").read_bytes()


def refusal(path):
    with pytest.raises(SetupError) as caught:
        ModelPlan(ModelOptions(str(path)))
    return str(caught.value)


def patched(data, at, letter, value):
    new = struct.pack(f"<{letter}", value)
    return data[:at] + new + data[at + len(new) :]


def after(data, text):
    return data.index(text) + len(text)


DAMAGE = {
    "is empty": lambda data: b"",
    "no GGUF file": lambda data: b"PK\3\4" + data[4:],
    "HTML page": lambda data: b"\n<!DOCTYPE html><html></html>",
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "format before GGUF": lambda data: b"tjgg" + data[4:],
    "version 1,": lambda data: patched(data, 4, "I", 1),
    "version 4,": lambda data: patched(data, 4, "I", 4),
    "big-endian": lambda data: patched(data, 4, "I", 3 << 24),
    "after 9000 bytes of its header": lambda data: data[:9000],
    "runs past its end": lambda data: data[:-1],
    "is too large": lambda data: patched(data, 24, "Q", 1 << 60),
    "unknown type 77": lambda data: patched(data, after(data, b"general.architecture"), "I", 77),
    "unknown type 139": lambda data: patched(data, after(data, b"attn_q.weight") + 20, "I", 139),
    "overlap": lambda data: patched(data, after(data, b"attn_q.weight") + 24, "Q", 0),
    "has 9 dimensions": lambda data: patched(data, after(data, b"attn_q.weight"), "I", 9),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, contents, cause):
    (file := tmp_path / "a.gguf").write_bytes(DAMAGE[cause](contents))
    message = refusal(file)
    assert cause in message
    assert str(file) in message


def test_no_changed_byte_of_a_header_raises_anything_else(tmp_path, model):
    metadata = {key: v[:3] if isinstance(v, list) else v for key, v in model.metadata.items()}
    file = write_file(tmp_path / "a.gguf", metadata, {"output_norm.weight": VECTOR})
    data, rng, refused = file.read_bytes(), random.Random(0), 0
    for at in range(len(data) - VECTOR.nbytes):
        file.write_bytes(patched(data, at, "B", rng.choice([0, 1, 9, 255])))
        try:
            Container.open(file)
        except SetupError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "gemma3", "architecture gemma3 is not supported"),
        ("general.type", "adapter", "of the type adapter"),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.attention.head_count", 0, "head_count must be at least 1"),
        ("llama.attention.head_count_kv", [2, 4], "head_count_kv must be int"),
        ("llama.attention.layer_norm_rms_epsilon", np.nan, "must be a finite number, not nan"),
        ("llama.attention.causal", False, "causal = False is not supported"),
        ("llama.final_logit_softcapping", 30.0, "softcapping = 30.0 is not supported"),
        ("llama.rope.dimension_count", 8, "dimension_count = 8 is not supported"),
        ("llama.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("llama.feed_forward_length", 256, "but a.gguf implies [256, 128]"),
        ("prism.hadamard.version", 1, "prism.hadamard.version = 1 is not supported"),
        ("tokenizer.ggml.model", "bert", "'bert' is not supported"),
        ("tokenizer.ggml.pre", "poro-chat", "'poro-chat' is not supported"),
        ("tokenizer.ggml.pre", None, "does not say how text is cut"),
        ("tokenizer.ggml.normalizer.lowercase", True, "lowercase = True is not supported"),
    ],
)
def test_a_setting_that_baton_lacks_is_refused(tmp_path, model, key, value, cause):
    file = write_file(tmp_path / "a.gguf", model.metadata | {key: value}, model.tensors)
    assert cause in refusal(file)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.0.attn_q.bias", VECTOR, "blk.0.attn_q.bias is not supported"),
        ("blk.0.attn_q.scale", VECTOR, "blk.0.attn_q.scale must be F32 of shape [1]"),
        ("blk.0.attn_gate.scale", VECTOR[:1], "blk.0.attn_gate.scale is not supported"),
        ("rope_factors_long.weight", VECTOR, "rope_factors_long.weight is not supported"),
        ("blk.0.attn_q_norm.weight", VECTOR, "blk.0.attn_q_norm.weight has no place"),
        ("blk.1.attn_norm.weight", VECTOR, "blk.1.attn_norm.weight has no place"),
        ("blk.0.ffn_up_exps.weight", VECTOR, "must be a stack of matrices"),
        ("rope_freqs.weight", VECTOR, "RoPE needs 8 factors, not 128"),
        ("blk.0.attn_v.weight", None, "lacks the tensor model.layers.0.self_attn.v_proj.weight"),
        ("blk.0.attn_v.weight", np.ones((32, 128), np.int8), "has the unsupported type I8"),
    ],
)
def test_a_tensor_that_baton_would_not_apply_is_refused(tmp_path, model, name, tensor, cause):
    changed = copy.copy(model)
    changed.tensors = {k: v for k, v in (model.tensors | {name: tensor}).items() if v is not None}
    assert cause in refusal(changed.write(tmp_path / "a.gguf"))


def test_shards_must_all_be_there_under_their_names(tmp_path, model):
    first = model.write(tmp_path / "a.gguf", split_max_tensors=6)
    second = first.with_name("a-00002-of-00002.gguf")
    renamed = second.rename(tmp_path / "b.gguf")
    assert "lacks a-00002-of-00002.gguf" in refusal(first)
    assert "is shard 2 of 2, but its name says 1 of 1" in refusal(renamed)
    second.write_bytes(first.read_bytes())
    assert "is shard 1 of 2, but its name says 2 of 2" in refusal(first)


def test_a_folder_of_variants_lists_them(tmp_path):
    for name in ("a-Q8_0", "a-Q4_0-00001-of-00002", "a-Q4_0-00002-of-00002", "mmproj-a", "imatrix"):
        (tmp_path / f"{name}.gguf").touch()
    assert refusal(tmp_path).endswith("Name one file: a-Q4_0-00001-of-00002.gguf, a-Q8_0.gguf.")


@pytest.mark.parametrize("name", ["a.gguf", "./a.gguf", "models/a.gguf", "a/b/c.gguf"])
def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    assert refusal(name) == f"The model file {name} does not exist."
