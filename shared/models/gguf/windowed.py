"""The settings of the architectures that have windows, in the manner of architectures.py."""

from collections.abc import Callable, Collection

from baton.shared.models.gguf.architectures import Config, expert_counts, head_size
from baton.shared.models.gguf.metadata import Metadata

SLIDING, FULL = "sliding_attention", "full_attention"
_SQRT_SOFTPLUS = 4  # as a value of expert_gating_func
_PATTERN = "attention.sliding_window_pattern"


def _windows(settings: Metadata, layers: int, period: int | None = None) -> Config:
    """The pattern says of each layer whether it has the window, or which layers have none."""
    if settings.is_array(_PATTERN):
        windowed = settings.of_layers(_PATTERN, bool, layers)
    else:
        period = settings.size(_PATTERN, period)
        windowed = [(number + 1) % period > 0 for number in range(layers)]
    return {
        "sliding_window": settings.size("attention.sliding_window"),
        "layer_types": [SLIDING if each else FULL for each in windowed],
    }


def _gpt_oss(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """Older files do not say that YaRN's bounds are left unrounded."""
    rope = common["rope_parameters"]
    settings.require("rope.freq_base_swa", rope["rope_theta"])
    config = head_size(settings, common) | _windows(settings, common["num_hidden_layers"], period=2)
    return (config | expert_counts(settings)) | {
        "model_type": "gpt_oss",
        "attention_bias": True,
        "intermediate_size": settings.size("expert_feed_forward_length"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _gemma4(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """How much of a head RoPE turns in the layers without a window is in a tensor."""
    layers = common["num_hidden_layers"]
    config = _windows(settings, layers)
    if config["layer_types"][-1] != FULL:  # transformers would take its window away.
        raise settings.error(_PATTERN, "must not give the last layer a window")
    if common["rope_parameters"]["rope_type"] != "default":
        raise settings.error("rope.scaling.type", "is not supported")
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", float, 1e4)}
    shared = settings.get("attention.shared_kv_layers", int, 0)
    config |= {
        "model_type": "gemma4_text",
        "num_kv_shared_layers": shared,
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 30.0) or None,
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": common["vocab_size"],
        "rope_parameters": {SLIDING: local, FULL: common["rope_parameters"]},
    }
    config |= _gemma4_heads(settings, config["layer_types"], tensors)
    return config | _gemma4_mlps(settings, layers - shared, shared)


def _gemma4_assistant(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """All its layers read the main model's cache, whatever the file says of them."""
    settings.pass_over("nextn_predict_layers")
    return _gemma4(settings, common, tensors) | {
        "backbone_hidden_size": settings.size("embedding_length_out"),
        "num_kv_shared_layers": common["num_hidden_layers"],
    }


def _gemma4_heads(settings: Metadata, kinds: list[str], tensors: Collection[str]) -> Config:
    dims = {}
    for kind, ending in ((SLIDING, "_swa"), (FULL, "")):
        dims[kind] = settings.size(f"attention.key_length{ending}")
        settings.require(f"attention.value_length{ending}", dims[kind])
        settings.require(f"rope.dimension_count{ending}", dims[kind])
    kv_heads = settings.of_layers("attention.head_count_kv", int, len(kinds))
    full = f"blk.{kinds.index(FULL)}"
    return {
        "attention_k_eq_v": not any(f"{full}.attn_{x}.weight" in tensors for x in ("v", "qkv")),
        "head_dim": dims[SLIDING],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(number): {"head_dim": dims[kind], "num_key_value_heads": kv_heads[number]}
            for number, kind in enumerate(kinds)
        },
    }


def _gemma4_mlps(settings: Metadata, owning: int, sharing: int) -> Config:
    """The layers that share a cache may have MLPs of twice the width."""
    widths = settings.of_layers("feed_forward_length", int, owning + sharing)
    is_doubled = len(set(widths)) > 1
    if is_doubled and widths != widths[:1] * owning + [2 * widths[0]] * sharing:
        raise settings.error("feed_forward_length", f"= {widths!r:.80} is not supported")
    config: Config = {"intermediate_size": widths[0], "use_double_wide_mlp": is_doubled}
    if not settings.get("expert_count", int, 0):
        settings.pass_over("expert_used_count", "expert_feed_forward_length")
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": settings.size("expert_count"),
        "top_k_experts": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
    }


def _deepseek4(settings: Metadata, common: Config, tensors: Collection[str]) -> Config:
    """The converter writes the MTP layer to a file of its own, which counts it among the blocks."""
    mtp_layers = settings.get("nextn_predict_layers", int, 0)
    mtp_layers *= any(".nextn." in name for name in tensors)
    common = common | {"num_hidden_layers": common["num_hidden_layers"] - mtp_layers}
    settings.require("expert_gating_func", _SQRT_SOFTPLUS)
    settings.require("expert_shared_count", 1)
    settings.require("expert_weights_norm", True)
    streams, layers = settings.size("hyper_connection.count"), common["num_hidden_layers"]
    settings.require("embedding_length_out", streams * common["hidden_size"])
    limits = settings.of_layers("swiglu_clamp_exp", float, layers)
    shared = settings.of_layers("swiglu_clamp_shexp", float, layers, limits[0])
    if len({*limits, *shared}) > 1:
        raise settings.error("swiglu_clamp_exp", "must be the same for all layers and experts")
    return _deepseek4_attention(settings, common) | {
        "model_type": "deepseek_v4",
        "hc_mult": streams,
        "hc_sinkhorn_iters": settings.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": settings.get("hyper_connection.epsilon", float),
        "num_hash_layers": settings.get("hash_layer_count", int),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": mtp_layers,
        "n_routed_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "intermediate_size": settings.size("expert_feed_forward_length"),  # an alias of the next
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "routed_scaling_factor": settings.get("expert_weights_scale", float) or 1.0,
        "swiglu_limit": limits[0],
    }


def _deepseek4_attention(settings: Metadata, common: Config) -> Config:
    """Only the layers that compress have YaRN, and it leaves their magnitudes alone."""
    ratios = settings.of_layers("attention.compress_ratios", int, common["num_hidden_layers"])
    if not set(ratios) <= {0, 4, 128}:
        raise settings.error("attention.compress_ratios", "may hold only 0, 4 and 128")
    config = head_size(settings, common, partly_rotated=True)
    rope = config["rope_parameters"]
    near = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    far = rope | {"rope_theta": settings.get("attention.compress_rope_freq_base", float)}
    far |= {"attention_factor": 1.0} if rope["rope_type"] == "yarn" else {}
    return config | {
        "compress_ratios": ratios,
        "index_n_heads": settings.size("attention.indexer.head_count"),
        "index_head_dim": settings.size("attention.indexer.key_length"),
        "index_topk": settings.size("attention.indexer.top_k"),
        "o_groups": settings.size("attention.output_group_count"),
        "o_lora_rank": settings.size("attention.output_lora_rank"),
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "q_lora_rank": settings.size("attention.q_lora_rank"),
        "rope_parameters": {"main": near | {"rope_type": "default"}, "compress": far},
        "sliding_window": settings.size("attention.sliding_window"),
    }


ARCHITECTURES: dict[str, Callable[[Metadata, Config, Collection[str]], Config]] = {
    "deepseek4": _deepseek4,
    "gemma4": _gemma4,
    "gemma4-assistant": _gemma4_assistant,
    "gpt-oss": _gpt_oss,
}
