"""A tiny configuration of each family, with the keys that its publisher writes.

The DeepSeek sizes split over up to 16 ranks, and the others over up to 8.
"""

from typing import Any

Config = dict[str, Any]

COMMON: Config = {
    "attention_dropout": 0.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 3,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "use_cache": True,
    "vocab_size": 49152,
}
YARN: Config = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}
V2: Config = COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "attention_bias": False,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "max_position_embeddings": 163840,
    "moe_intermediate_size": 64,
    "moe_layer_freq": 1,
    "n_group": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "rope_theta": 10000,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "topk_group": 1,
    "topk_method": "greedy",
    "v_head_dim": 32,
}
V3: Config = V2 | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "ep_size": 1,
    "n_group": 4,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 96,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_group": 2,
    "topk_method": "noaux_tc",
}
V32: Config = V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_head_dim": 32,
    "index_n_heads": 32,  # with few heads, ReLU leaves many scores tied at exactly zero
    "index_topk": 32,
}
QWEN3: Config = COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "head_dim": 32,  # not hidden_size / heads, as in the real model
    "max_position_embeddings": 131072,
    "mlp_only_layers": [],
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "num_experts": 16,
    "num_key_value_heads": 4,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    "rope_theta": 1000000.0,
    "sliding_window": None,
    "use_sliding_window": False,
}
MIXTRAL: Config = COMMON | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "intermediate_size": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 2,
    "num_local_experts": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
    "sliding_window": None,
}
LLAMA: Config = COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "rope_theta": 10000.0,
}
GRANITE: Config = LLAMA | {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "attention_multiplier": 0.2,
    "embedding_multiplier": 1.5,
    "intermediate_size": 48,  # not a whole tile
    "logits_scaling": 1.25,
    "num_key_value_heads": 4,
    "num_local_experts": 16,
    "residual_multiplier": 0.75,
}
DENSE_GRANITE: Config = {k: v for k, v in GRANITE.items() if k != "num_local_experts"} | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "attention_bias": True,
    "intermediate_size": 384,
    "mlp_bias": True,
}
MISTRAL: Config = LLAMA | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "head_dim": 32,
    "sliding_window": None,
}
QWEN2: Config = LLAMA | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "max_window_layers": 2,
    "sliding_window": 16,
    "use_sliding_window": False,
}
DENSE_QWEN3: Config = QWEN2 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "attention_bias": False,
    "head_dim": 32,
}
GLM: Config = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "routed_scaling_factor": 2.5,
    "topk_group": 1,
}
GLM4: Config = (LLAMA | GLM) | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "attention_bias": True,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": True,
}
GLM4_LITE: Config = (V3 | GLM) | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "v_head_dim": 48,
}
GLM5: Config = (V32 | GLM) | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "index_topk_pattern": "FFS",
    "indexer_rope_interleave": True,
    "rope_interleave": True,
}
MINIMAX: Config = MIXTRAL | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "head_dim": 32,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 2,
    "rotary_dim": 16,
    "scoring_func": "sigmoid",
}
KIMI: Config = V3 | {
    "model_type": "kimi_k2",
    "n_group": 1,
    "num_nextn_predict_layers": 0,
    "topk_group": 1,
}
HYBRID: Config = COMMON | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "rope_theta": 10000000,
}
QWEN3_5: Config = HYBRID | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
QWEN3_5_MOE: Config = HYBRID | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "moe_intermediate_size": 64,
    "num_experts": 16,
    "shared_expert_intermediate_size": 64,
}
QWEN3_NEXT: Config = QWEN3_5_MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "norm_topk_prob": True,
}
SLIDING, FULL = "sliding_attention", "full_attention"
GPT_OSS: Config = COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "attention_bias": True,
    "head_dim": 32,
    "intermediate_size": 64,
    "layer_types": [SLIDING, FULL, SLIDING],
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "num_local_experts": 16,
    "rms_norm_eps": 1e-5,
    "rope_scaling": YARN | {"factor": 32.0, "truncate": False},
    "rope_theta": 150000,
    "sliding_window": 32,
    "swiglu_limit": 1.5,  # low enough to matter
}
GEMMA4_UNIFIED: Config = {
    key: value for key, value in COMMON.items() if key not in ("hidden_act", "num_experts_per_tok")
} | {
    "architectures": ["Gemma4UnifiedForCausalLM"],
    "model_type": "gemma4_unified_text",
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 64,
    "head_dim": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "layer_types": [SLIDING, SLIDING, FULL],
    "max_position_embeddings": 262144,
    "num_global_key_value_heads": 1,
    "num_key_value_heads": 4,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 10000.0},
    },
    "sliding_window": 32,
    "use_double_wide_mlp": False,
}
GEMMA4: Config = GEMMA4_UNIFIED | {  # It has the experts of 26B-A4B, and the savings of E2B too.
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 32,
    "intermediate_size": 96,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "moe_intermediate_size": 64,
    "num_experts": 16,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "top_k_experts": 4,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": COMMON["vocab_size"],
}
ASSISTANT: Config = {  # how a Gemma 4's assistant differs from it
    "enable_moe_block": False,
    "hidden_size": 64,
    "hidden_size_per_layer_input": 0,
    "layer_types": [SLIDING, SLIDING, FULL],
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 0,
}
V4: Config = {key: value for key, value in COMMON.items() if key != "intermediate_size"} | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_rate_hca": 16,  # in place of 128
    "compress_ratios": [0, 4, 128, 0],
    "compress_rope_theta": 160000,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 64,
    "index_head_dim": 32,
    "index_n_heads": 32,
    "index_topk": 8,
    "max_position_embeddings": 1048576,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 4,
    "o_lora_rank": 32,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 16,
    "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 32,
    "swiglu_limit": 1.5,
    "topk_method": "noaux_tc",
}
_ALL = V32, V3, V2, QWEN3, MIXTRAL, LLAMA, GRANITE, DENSE_GRANITE, MISTRAL, QWEN2, DENSE_QWEN3
_MORE = GLM4, GLM4_LITE, GLM5, MINIMAX, KIMI, QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
_WINDOWED = GPT_OSS, GEMMA4, GEMMA4_UNIFIED, V4
CONFIGS = {c["model_type"]: c for c in _ALL + _MORE + _WINDOWED}
DENSE = "llama", "granite", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma4_unified_text"
