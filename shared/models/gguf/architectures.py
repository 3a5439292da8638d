"""The settings that are particular to each architecture of a GGUF file.

Each function takes the architecture's metadata, the settings that all architectures have, and the
names of the file's tensors.
"""

import logging
from collections.abc import Callable, Collection
from typing import Any

from baton.shared.models.gguf.metadata import Metadata

log = logging.getLogger(__name__)

Config = dict[str, Any]
_SOFTMAX, _SIGMOID = 1, 2  # the values of expert_gating_func


def head_size(settings: Metadata, common: Config, partly_rotated: bool = False) -> Config:
    usual = common["hidden_size"] // common["num_attention_heads"]
    dim = settings.size("attention.key_length", usual)
    settings.require("attention.value_length", dim)
    if not partly_rotated:
        settings.require("rope.dimension_count", dim)
        return {"head_dim": dim}
    rotated = {"partial_rotary_factor": settings.size("rope.dimension_count") / dim}
    return {"head_dim": dim, "rope_parameters": common["rope_parameters"] | rotated}


def _biases(tensors: Collection[str]) -> Config:
    """Infers the settings for biases from the tensors, because the metadata has no key for them."""
    return {
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def expert_counts(settings: Metadata) -> Config:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _llama(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    if settings.get("expert_count", int, 0):
        return {"model_type": "mixtral"} | head_size(settings, common) | expert_counts(settings)
    settings.pass_over("expert_used_count")
    return {"model_type": "llama"} | head_size(settings, common) | _biases(tensors)


def _granite(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """In Granite's files, a multiplier of 0 stands for the default."""
    settings.require("rope.scaling.finetuned", True)  # In Granite's files, False turns RoPE off.
    config = head_size(settings, common) | _biases(tensors)
    return config | {
        "model_type": "granite",
        "attention_multiplier": settings.get("attention.scale", float, 0.0)
        or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": settings.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": settings.get("logit_scale", float, 0.0) or 1.0,
    }


def _granitemoe(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    return (
        _granite(settings, common, tensors) | expert_counts(settings) | {"model_type": "granitemoe"}
    )


def _qwen2(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    return {"model_type": "qwen2", "attention_bias": True} | head_size(settings, common)


def _qwen3(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    return {"model_type": "qwen3"} | head_size(settings, common) | _biases(tensors)


def _qwen_experts(settings: Metadata) -> Config:
    """The converter does not write norm_topk_prob, and llama.cpp always normalises."""
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3moe(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    return _qwen3(settings, common, tensors) | _qwen_experts(settings) | {"model_type": "qwen3_moe"}


def _qwen35(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """RoPE's sections make no difference to text."""
    settings.pass_over("rope.dimension_sections")
    layers = common["num_hidden_layers"] - settings.get("nextn_predict_layers", int, 0)
    every, heads = settings.size("full_attention_interval", 4), settings.size("ssm.time_step_rank")
    usual = [(number + 1) % every > 0 for number in range(layers)]
    recurrent = settings.array("attention.recurrent_layers", bool, usual)[:layers]
    return head_size(settings, common, partly_rotated=True) | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": settings.size("ssm.inner_size") // heads,
    }


def _qwen35moe(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    return (_qwen35(settings, common, tensors) | _qwen_experts(settings)) | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length"),
    }


def _qwen3next(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    return _qwen35moe(settings, common, tensors) | {"model_type": "qwen3_next"}


def _minimax_m2(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    settings.require("expert_gating_func", _SIGMOID)
    width = settings.size("expert_feed_forward_length")
    config = {"model_type": "minimax_m2", "intermediate_size": width}
    return config | head_size(settings, common, partly_rotated=True) | expert_counts(settings)


def _glm4moe(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    settings.require("expert_gating_func", _SIGMOID)
    config = head_size(settings, common, partly_rotated=True) | _deepseek_layers(settings, common)
    return (config | _deepseek_routing(settings, has_bias=True)) | {
        "model_type": "glm4_moe",
        "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in tensors),
        "use_qk_norm": any(name.endswith("attn_q_norm.weight") for name in tensors),
    }


def _deepseek_layers(settings: Metadata, common: Config) -> Config:
    """The file counts MTP layers among its blocks."""
    mtp_layers = settings.get("nextn_predict_layers", int, 0)
    return {
        "num_hidden_layers": common["num_hidden_layers"] - mtp_layers,
        "num_nextn_predict_layers": mtp_layers,
        "first_k_dense_replace": settings.get("leading_dense_block_count", int, 0),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "n_shared_experts": settings.get("expert_shared_count", int, 0),
    }


def _deepseek2(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """Newer files give the cache's widths as the lengths of keys and values, and the heads' own
    under other keys."""
    settings.pass_over("attention.key_length", "attention.value_length")
    ending = "_mla" if "attention.key_length_mla" in settings else ""
    rotary, rope = settings.size("rope.dimension_count"), dict(common["rope_parameters"])
    weight = round(10 * settings.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6)
    if weight and rope["rope_type"] == "yarn":
        # The file has only the second of these, and DeepSeek's models have them equal.
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    config = _deepseek_layers(settings, common) | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": settings.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": settings.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": settings.size(f"attention.key_length{ending}") - rotary,
        "v_head_dim": settings.size(f"attention.value_length{ending}"),
        "rope_parameters": rope,
    }
    dense = config["first_k_dense_replace"]
    if dense >= common["num_hidden_layers"] and "expert_count" not in settings:
        return config
    return config | _deepseek_routing(settings, f"blk.{dense}.exp_probs_b.bias" in tensors)


def _deepseek_routing(settings: Metadata, has_bias: bool) -> Config:
    """The file has no topk_method, but the gating function and the groups imply it."""
    groups = settings.get("expert_group_count", int, 0) or 1
    config: Config = {
        "n_routed_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "routed_scaling_factor": settings.get("expert_weights_scale", float, 0.0) or 1.0,
        "norm_topk_prob": settings.get("expert_weights_norm", bool, False),
        "n_group": groups,
        "topk_group": settings.get("expert_group_used_count", int, 0) or groups,
    }
    if "expert_group_count" not in settings:
        log.warning(
            "%s does not say whether experts are chosen by groups, so they are not, as in "
            "llama.cpp. If the model has groups, convert it with a newer converter.",
            settings.source,
        )
    gating = settings.get("expert_gating_func", int, 0) or (_SIGMOID if has_bias else _SOFTMAX)
    if gating == _SIGMOID:
        return config
    if gating != _SOFTMAX:
        raise settings.error("expert_gating_func", f"= {gating} is not supported")
    settings.require("expert_weights_norm", False)
    method = "group_limited_greedy" if groups > 1 else "greedy"
    return config | {"model_type": "deepseek_v2", "topk_method": method}


def _deepseek32(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    settings.require("expert_gating_func", _SIGMOID)
    return _deepseek2(settings, common, tensors) | {
        "model_type": "deepseek_v32",
        "index_n_heads": settings.size("attention.indexer.head_count"),
        "index_head_dim": settings.size("attention.indexer.key_length"),
        "index_topk": settings.size("attention.indexer.top_k"),
    }


def _glm_dsa(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """An older file does not say which layers have an indexer. As in llama.cpp, a context of a
    million tokens then means GLM-5.2's pattern."""
    config = _deepseek32(settings, common, tensors)
    is_long = common["max_position_embeddings"] >= 1 << 20
    usual = [not is_long or n < 2 or n % 4 == 2 for n in range(config["num_hidden_layers"])]
    has_indexer = settings.array("attention.indexer.types", bool, usual)
    kinds = ["full" if each else "shared" for each in has_indexer]
    return config | {"model_type": "glm_moe_dsa", "indexer_types": kinds}


ARCHITECTURES: dict[str, Callable[[Metadata, Config, Collection[str]], Config]] = {
    "deepseek2": _deepseek2,
    "deepseek32": _deepseek32,
    "glm-dsa": _glm_dsa,
    "glm4moe": _glm4moe,
    "granite": _granite,
    "granitemoe": _granitemoe,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35moe,
    "qwen3moe": _qwen3moe,
    "qwen3next": _qwen3next,
}
