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
from tests.support.tiny_configs import FULL, SLIDING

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


def gemma(*shape, period=6, **others):
    """Every `period`th layer has no window."""
    kinds = ([SLIDING] * (period - 1) + [FULL]) * (shape[0] // period)
    return sizes(*shape, 262144, layer_types=kinds) | others


LARGE_GEMMA = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
# With each model's billions of parameters. What is left out is transformers' default. No size has
# been checked against its publisher's own config.json: they are transformers' defaults, or as
# other projects quote them. V4-Pro's order of compression rates is transformers' default.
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
        gemma(30, 2816, 2112, 16, 8, **LARGE_GEMMA)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, "num_global_key_value_heads": 2},
    ),
    "gemma-4-31B": (
        "gemma4_text",
        30.7 + 1.41,  # The second term is that head.
        gemma(60, 5376, 21504, 32, 16, **LARGE_GEMMA, num_global_key_value_heads=4),
    ),
    "gemma-4-12B": (
        "gemma4_unified_text",
        11.95 + 1.01,
        gemma(48, 3840, 15360, 16, 8, **LARGE_GEMMA, num_global_key_value_heads=1),
    ),
    "gemma-4-E4B": (
        "gemma4_text",
        7.5 + 0.67,  # without the models for images and sound
        gemma(42, 2560, 10240, 8, 2, num_kv_shared_layers=18),
    ),
    "gemma-4-E2B": (
        "gemma4_text",
        4.65 + 0.40,
        gemma(35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    ),
    "DeepSeek-V4-Flash": ("deepseek_v4", 284, {}),
    "DeepSeek-V4-Pro": (
        "deepseek_v4",
        1573,  # It is quoted as 1.6 trillion.
        {"num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128}
        | {"n_routed_experts": 384, "moe_intermediate_size": 3072, "routed_scaling_factor": 2.5}
        | {"q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024},
    ),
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


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[pytest.mark.exhaustive] * ("V4-Pro" in each)) for each in MODELS],
)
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
    whole = (plan := ModelPlan(options)).weight_bytes
    assert whole / 2e9 == pytest.approx(billions, rel=0.01)
    layout = ParallelLayout(tp=4, etp=1 if plan.full_decoder.experts else 4)
    assert whole / 4 <= ModelPlan(options, RankInfo(layout, 3)).weight_bytes < whole / 3.8
    (tmp_path / "model.safetensors").unlink()
