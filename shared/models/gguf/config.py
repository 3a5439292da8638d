"""Turns a GGUF file's metadata back into the config.json that llama.cpp's converter read."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from baton.shared.errors import SetupError
from baton.shared.models.gguf.metadata import Metadata

log = logging.getLogger(__name__)

Config = dict[str, Any]
_SOFTMAX, _SIGMOID = 1, 2  # the values of expert_gating_func


def _architecture(metadata: Metadata) -> str:
    """Returns the file's architecture, after checking that it is a model that Baton runs."""
    if (kind := metadata.get("general.type", str, "model")) != "model":
        raise SetupError(f"{metadata.source} is of the type {kind}, not a model.")
    if (name := metadata.get("general.architecture", str)) not in _FAMILIES:
        raise SetupError(
            f"{metadata.source}: the architecture {name} is not supported. In GGUF files these "
            f"are: {', '.join(_FAMILIES)}."
        )
    return name


def config_of(metadata: Metadata, tensors: Collection[str]) -> Config:
    """Returns the configuration of a model with these tensors. Any setting of the architecture
    that goes unread is refused, since it could change the answer."""
    name = _architecture(metadata)
    settings = metadata.section(name)
    tokens = len(metadata.array("tokenizer.ggml.tokens", str))
    config = {
        "vocab_size": settings.get("vocab_size", int, tokens),
        "tie_word_embeddings": "output.weight" not in tensors,
        **_common(settings),
    }
    config |= _FAMILIES[name](settings, config, tensors)
    settings.refuse_unread()
    metadata.section("prism").refuse_unread()  # Such weights expect rotated activations.
    return config


def _common(settings: Metadata) -> Config:
    heads, context = _size(settings, "attention.head_count"), _size(settings, "context_length")
    settings.require("attention.causal", True)
    if 0 < (window := settings.get("attention.sliding_window", int, 0)) < context:
        raise settings.error("attention.sliding_window", f"= {window} is not supported")
    settings.pass_over("tensor_data_layout", "rope.scaling.finetuned")
    return {
        "hidden_size": _size(settings, "embedding_length"),
        "intermediate_size": settings.optional("feed_forward_length", int),
        "max_position_embeddings": context,
        "num_attention_heads": heads,
        "num_hidden_layers": _size(settings, "block_count"),
        "num_key_value_heads": _size(settings, "attention.head_count_kv", heads),
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(settings, context),
    }


def _size(settings: Metadata, key: str, default: int | None = None) -> int:
    if (size := settings.get(key, int, default)) < 1:
        raise settings.error(key, f"must be at least 1, not {size}")
    return size


def _rope(settings: Metadata, context: int) -> Config:
    """Llama 3's scaling is not here but in the tensor rope_freqs."""
    rope: Config = {
        "rope_type": "default",
        "rope_theta": settings.get("rope.freq_base", float, 10000.0),
    }
    kind = settings.get("rope.scaling.type", str, "linear")
    older = settings.get("rope.scale_linear", float, 0.0)
    factor = settings.get("rope.scaling.factor", float, older) or 1.0
    original = settings.get("rope.scaling.original_context_length", int, context)
    settings.require("rope.scaling.attn_factor", 1)
    if kind == "none" or (kind == "linear" and factor == 1):
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return rope
    settings.require("rope.scaling.type", "yarn")
    settings.require("rope.scaling.yarn_ext_factor", 1)
    optional = {
        "attention_factor": settings.optional("rope.scaling.yarn_attn_factor", float),
        "beta_fast": settings.optional("rope.scaling.yarn_beta_fast", float),
        "beta_slow": settings.optional("rope.scaling.yarn_beta_slow", float),
        "truncate": settings.optional("rope.scaling.yarn_truncate", bool),
    }
    stated = {key: value for key, value in optional.items() if value is not None}
    return rope | stated | {"original_max_position_embeddings": original}


def _head_dim(settings: Metadata, common: Config) -> int:
    usual = common["hidden_size"] // common["num_attention_heads"]
    dim = _size(settings, "attention.key_length", usual)
    settings.require("attention.value_length", dim)
    settings.require("rope.dimension_count", dim)
    return dim


def _llama(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    config = {"model_type": "llama", "head_dim": _head_dim(settings, common)}
    if not settings.get("expert_count", int, 0):
        settings.pass_over("expert_used_count")
        return config
    return config | {
        "model_type": "mixtral",
        "num_local_experts": _size(settings, "expert_count"),
        "num_experts_per_tok": _size(settings, "expert_used_count"),
    }


def _granitemoe(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """A scale of 0 means the usual one."""
    dim = _head_dim(settings, common)
    return {
        "model_type": "granitemoe",
        "head_dim": dim,
        "num_local_experts": _size(settings, "expert_count"),
        "num_experts_per_tok": _size(settings, "expert_used_count"),
        "attention_multiplier": settings.get("attention.scale", float, 0.0) or dim**-0.5,
        "embedding_multiplier": settings.get("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": settings.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": settings.get("logit_scale", float, 0.0) or 1.0,
    }


def _qwen3moe(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """The converter does not write norm_topk_prob, and llama.cpp always normalises."""
    return {
        "model_type": "qwen3_moe",
        "head_dim": _head_dim(settings, common),
        "num_experts": _size(settings, "expert_count"),
        "num_experts_per_tok": _size(settings, "expert_used_count"),
        "moe_intermediate_size": _size(settings, "expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _deepseek2(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """Newer files give the cache's widths as the lengths of keys and values, and the heads' own
    under other keys."""
    settings.pass_over("attention.key_length", "attention.value_length")
    ending = "_mla" if "attention.key_length_mla" in settings else ""
    rotary, rope = _size(settings, "rope.dimension_count"), dict(common["rope_parameters"])
    weight = round(10 * settings.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6)
    if weight and rope["rope_type"] == "yarn":
        # The file has only the second of these, and DeepSeek's models have them equal.
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    mtp_layers = settings.get("nextn_predict_layers", int, 0)
    dense = settings.get("leading_dense_block_count", int, 0)
    config = {
        "model_type": "deepseek_v3",
        "num_hidden_layers": common["num_hidden_layers"] - mtp_layers,
        "num_nextn_predict_layers": mtp_layers,
        "first_k_dense_replace": dense,
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": settings.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": _size(settings, "attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": _size(settings, f"attention.key_length{ending}") - rotary,
        "v_head_dim": _size(settings, f"attention.value_length{ending}"),
        "rope_parameters": rope,
        "moe_intermediate_size": _size(settings, "expert_feed_forward_length"),
        "n_shared_experts": settings.get("expert_shared_count", int, 0),
    }
    if dense >= common["num_hidden_layers"] and "expert_count" not in settings:
        return config
    return config | _deepseek_routing(settings, f"blk.{dense}.exp_probs_b.bias" in tensors)


def _deepseek_routing(settings: Metadata, has_bias: bool) -> Config:
    """The file has no topk_method, but the gating function and the groups imply it."""
    groups = settings.get("expert_group_count", int, 0) or 1
    config: Config = {
        "n_routed_experts": _size(settings, "expert_count"),
        "num_experts_per_tok": _size(settings, "expert_used_count"),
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
        "index_n_heads": _size(settings, "attention.indexer.head_count"),
        "index_head_dim": _size(settings, "attention.indexer.key_length"),
        "index_topk": _size(settings, "attention.indexer.top_k"),
    }


_FAMILIES: dict[str, Callable[[Metadata, Config, Collection[str]], Config]] = {
    "deepseek2": _deepseek2,
    "deepseek32": _deepseek32,
    "granitemoe": _granitemoe,
    "llama": _llama,
    "qwen3moe": _qwen3moe,
}
