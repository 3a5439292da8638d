"""Models of the published sizes pass planning. transformers gives each tensor's name and shape, and
the weight file has a hole in place of their values."""

import json
import math
import shutil
import struct

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.shared.models.loader import ModelPlan
from baton.shared.options import ModelOptions
from baton.shared.parallel.layout import ParallelLayout, RankInfo
from tests.released.surface import DATA
from tests.support.tiny import write_json
from tests.support.tiny_configs import DENSE

pytestmark = pytest.mark.slow


def sizes(layers, hidden, width, heads, kv_heads, vocabulary, **others):
    return others | {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


# With each model's billions of parameters. What is left out is transformers' default.
MODELS = {
    "Qwen2.5-7B": ("qwen2", 7.6, sizes(28, 3584, 18944, 28, 4, 152064)),
    "Qwen3-8B": ("qwen3", 8.2, sizes(36, 4096, 12288, 32, 8, 151936)),
    "Mistral-7B-v0.3": ("mistral", 7.2, {"vocab_size": 32768, "sliding_window": None}),
    "granite-3.3-8b": ("granite", 8.4, sizes(40, 4096, 12800, 32, 8, 49159)),
    "GLM-4.5-Air": ("glm4_moe", 107, {"head_dim": 128, "attention_bias": True}),
    "GLM-4.7-Flash": ("glm4_moe_lite", 30, {}),
    "GLM-5": ("glm_moe_dsa", 744, {}),
    "MiniMax-M2": ("minimax_m2", 229, {"rotary_dim": 64}),
    "Qwen3-Next-80B-A3B": ("qwen3_next", 80, {}),
    "Qwen3.5-9B": ("qwen3_5_text", 9.0, {}),
    "Qwen3.6-35B-A3B": ("qwen3_5_moe_text", 34.7, {}),
    "gpt-oss-120b": ("gpt_oss", 116.8, {}),
    "gpt-oss-20b": ("gpt_oss", 20.9, {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gemma-4-26B-A4B": (
        "gemma4_text",
        26.0,  # In bf16, its tied head is packed beside the embedding table.
        sizes(30, 2816, 2112, 16, 8, 262144, hidden_size_per_layer_input=0, attention_k_eq_v=True)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, "num_global_key_value_heads": 2, "sliding_window": 1024},
    ),
    "DeepSeek-V4-Flash": ("deepseek_v4", 284, {}),
    "Kimi-K2": (
        "kimi_k2",
        1026,
        sizes(61, 7168, 18432, 64, 64, 163840, n_routed_experts=384, first_k_dense_replace=1)
        | {"n_group": 1, "topk_group": 1},
    ),
}


def write_hollow_weights(file, model):
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        dtype, size = ("BF16", 2) if tensor.is_floating_point() else ("I64", 8)
        start, end = end, end + size * math.prod(tensor.shape)
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        out.truncate(out.tell() + end)


@pytest.mark.parametrize("name", MODELS)
def test_a_published_size_passes_planning_on_four_ranks(tmp_path, name):
    arch, billions, settings = MODELS[name]
    config = AutoConfig.for_model(arch.replace("kimi_k2", "deepseek_v3"), **settings)
    with torch.device("meta"):
        write_hollow_weights(
            tmp_path / "model.safetensors", AutoModelForCausalLM.from_config(config)
        )
    write_json(tmp_path / "config.json", settings | {"model_type": arch})
    shutil.copy(DATA / "tokenizer.json", tmp_path)
    options = ModelOptions(str(tmp_path), dtype="bfloat16")
    whole = ModelPlan(options).weight_bytes
    assert whole / 2e9 == pytest.approx(billions, rel=0.01)
    layout = ParallelLayout(tp=4, etp=4 if arch in DENSE else 1)
    assert whole / 4 <= ModelPlan(options, RankInfo(layout, 3)).weight_bytes < whole / 3.8
    (tmp_path / "model.safetensors").unlink()
