"""The real models, real text for them, and the precisions."""

import random
from pydoc_data.topics import topics

from baton.shared.models.hub import locate
from baton.shared.models.model_folder import read_json

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PRECISIONS = {
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "w8a8": {"dtype": "bfloat16", "quantization": "w8a8"},
    "w4a8": {"dtype": "bfloat16", "quantization": "w4a8"},
}

LONG_TEXT = topics["specialnames"]  # from Python's language reference


def precision_flags(precision):
    return [f"--{name}={value}" for name, value in PRECISIONS[precision].items()]


def random_tokens(length, seed=0, end=49_000):
    return random.Random(f"{length} {seed}").choices(range(100, end), k=length)


def one_real_layer(hidden, heads, **others):
    """Changes to a tiny configuration: one layer of real shapes, with few tokens and experts."""
    sizes = {"num_hidden_layers": 1, "vocab_size": 512, "hidden_size": hidden}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": heads} | others


_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_EXPERTS = {"first_k_dense_replace": 0, "num_nextn_predict_layers": 0, "n_routed_experts": 4}
_EXPERTS |= {"num_experts_per_tok": 2}
_MLA |= _EXPERTS
_V32 = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "q_lora_rank": 1536}
_GLM5 = _V32 | {"index_n_heads": 32, "index_topk_pattern": "F", "q_lora_rank": 2048}
_GLM5 |= {"qk_nope_head_dim": 192, "v_head_dim": 256}
_BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
REAL_LAYERS = {
    "deepseek_v32": one_real_layer(
        7168, 128, **_MLA, **_V32, moe_intermediate_size=2048, n_group=2, topk_group=1
    ),
    "deepseek_v2": one_real_layer(2048, 16, **_MLA, moe_intermediate_size=1408),
    "qwen3_moe": one_real_layer(
        2048, 32, num_key_value_heads=4, head_dim=128, moe_intermediate_size=768
    ),
    "glm4_moe": one_real_layer(
        4096, 96, **_EXPERTS, num_key_value_heads=8, head_dim=128, moe_intermediate_size=1408
    ),
    "glm_moe_dsa": one_real_layer(6144, 64, **_MLA | _GLM5, moe_intermediate_size=2048),
    "minimax_m2": one_real_layer(
        3072, 48, num_key_value_heads=8, head_dim=128, rotary_dim=64, intermediate_size=1536
    ),
    "qwen3_5_moe_text": one_real_layer(2048, 16, num_key_value_heads=2, head_dim=256)
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gpt_oss": one_real_layer(2880, 64, num_key_value_heads=8, head_dim=64, sliding_window=128)
    | _BOTH_KINDS
    | {"intermediate_size": 2880, "num_local_experts": 4, "swiglu_limit": 7.0},
    "gemma4_text": one_real_layer(2816, 16, num_key_value_heads=8, head_dim=256)
    | _BOTH_KINDS
    | {"global_head_dim": 512, "num_global_key_value_heads": 2, "sliding_window": 1024}
    | {"intermediate_size": 2112, "moe_intermediate_size": 704, "num_experts": 4}
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "top_k_experts": 2},
    "deepseek_v4": one_real_layer(4096, 64, **_EXPERTS, num_key_value_heads=1, head_dim=512)
    | {"num_hidden_layers": 2, "compress_ratios": [4, 128], "compress_rate_hca": 128}
    | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 64, "sliding_window": 128}
    | {"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "qk_rope_head_dim": 64}
    | {"moe_intermediate_size": 2048, "swiglu_limit": 10.0},
    "qwen2": one_real_layer(3584, 28, num_key_value_heads=4, intermediate_size=18944),
    "mixtral": one_real_layer(
        4096, 32, num_key_value_heads=8, intermediate_size=14336, num_local_experts=2
    ),
}


def undated_template(folder):
    """Writes the default model's chat template with a fixed day in place of today's, so that a
    greedy answer is the same on every day."""
    source = read_json(locate(GRANITE, weights=False) / "tokenizer_config.json")["chat_template"]
    before, after = source.split("strftime_now('%B %d, %Y')")
    (path := folder / "granite.jinja").write_text(f"{before}'December 30, 2026'{after}")
    return path
