"""What llama.cpp's converter makes of gpt-oss, Gemma 4 and DeepSeek-V4."""

import re

import gguf
import numpy as np
import torch

from tests.support.tiny_configs import FULL, SLIDING

ARCHITECTURES = {"deepseek_v4": "deepseek4", "gemma4_text": "gemma4", "gpt_oss": "gpt-oss"}
# What a file cannot say must have the publisher's value. V4's heads are a multiple of that rate.
FIXED = {
    "deepseek_v4": {"compress_rate_hca": 128, "head_dim": 128},
    "gpt_oss": {"swiglu_limit": 7.0},
}
_V4_NAMES = [
    (r"^layers", "blk"),
    (r"^embed", "token_embd"),
    (r"^norm", "output_norm"),
    (r"^head", "output"),
    (r"^hc_head", "output_hc"),
    (r"attn\.indexer\.compressor\.w?", "indexer_compressor_"),
    (r"attn\.compressor\.w?", "attn_compressor_"),
    (r"attn\.indexer\.wq_b", "indexer.attn_q_b"),
    (r"attn\.indexer\.weights_proj", "indexer.proj"),
    (r"attn\.attn_sink", "attn_sinks"),
    (r"attn\.(q|kv)_norm", r"attn_\1_a_norm"),
    (r"attn\.wo", "attn_output"),
    (r"attn\.w", "attn_"),
    (r"ffn\.gate\.tid2eid", "ffn_gate_tid2eid"),
    (r"ffn\.gate\.bias", "exp_probs_b.bias"),
    (r"ffn\.gate", "ffn_gate_inp"),
    (r"\.w1", ".gate"),
    (r"\.w2", ".down"),
    (r"\.w3", ".up"),
    (r"ffn\.shared_experts\.(\w+)", r"ffn_\1_shexp"),
    (r"ffn\.experts\.\d+\.(\w+)", r"ffn_\1_exps"),
]


def settings(config):
    """The keys beyond those that every architecture has."""
    own = {"deepseek_v4": _v4_settings, "gemma4_text": _gemma_settings, "gpt_oss": _oss_settings}
    window = {"attention.sliding_window": config["sliding_window"]}
    return window | own[config["model_type"]](config)


def converted(weights, config):
    if config["model_type"] == "deepseek_v4":
        return _v4_tensors(weights)
    is_gemma = config["model_type"] == "gemma4_text"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH["GEMMA4" if is_gemma else "GPT_OSS"], 8)
    found = {}
    for key, tensor in weights.items():
        at = "blk." + "".join(key.split(".")[2:3])
        if not is_gemma and ".experts." in key:
            kind, stack = ("bias", tensor) if key.endswith("bias") else ("weight", tensor.mT)
            parts = {"gate": stack[:, ::2], "up": stack[:, 1::2]}
            for matrix, part in (parts if "gate_up" in key else {"down": stack}).items():
                found[f"{at}.ffn_{matrix}_exps.{kind}"] = part
        elif key.endswith("scale"):
            found[f"{at}.ffn_{'down_exps' if 'expert' in key else 'gate_inp'}.scale"] = tensor
        else:
            found[names.get_name(_with_kind(key), try_suffixes=(".weight", ".bias"))] = tensor
    return found


def v4_mtp(weights, layer):
    """The tensors of the file that holds V4's MTP layer, which is the block `layer` there."""
    own = {key[len("mtp.0.") :]: each for key, each in weights.items() if key.startswith("mtp.0.")}
    joined = torch.cat([own.pop(f"{x}_proj.weight") for x in "eh"], dim=1)
    nextn = {"eh_proj": joined, "shared_head_norm": own.pop("norm.weight")}
    nextn |= {name: own.pop(f"{name}.weight") for name in ("enorm", "hnorm")}
    named = {key if "hc_head" in key else f"layers.{layer}.{key}": own[key] for key in own}
    named |= {key: weights[key] for key in ("embed.weight", "norm.weight", "head.weight")}
    found = _v4_tensors(named) | {f"blk.{layer}.nextn.{key}.weight": nextn[key] for key in nextn}
    return {key: each.numpy() for key, each in found.items()}


def assistant_file(weights, config):
    """The settings and the tensors of a Gemma 4 assistant's file, beyond those of the model's."""
    text = config["text_config"]
    values = settings(text) | {
        "block_count": text["num_hidden_layers"],
        "nextn_predict_layers": text["num_hidden_layers"],
        "embedding_length": text["hidden_size"],
        "embedding_length_out": config["backbone_hidden_size"],
        "attention.head_count": text["num_attention_heads"],
    }
    values |= dict.fromkeys(("expert_count", "expert_feed_forward_length"))
    found = converted({key: weights[key] for key in weights if key.startswith("model.")}, text)
    found |= {f"nextn.{key}": weights[key] for key in weights if "_projection" in key}
    return values, extra_tensors(text) | {key: each.numpy() for key, each in found.items()}


def extra_tensors(config):
    if config["model_type"] != "gemma4_text":
        return {}
    pairs = config["global_head_dim"] // 2
    turning = pairs * config["rope_parameters"][FULL]["partial_rotary_factor"]
    return {"rope_freqs.weight": np.where(np.arange(pairs) < turning, 1, 1e30).astype("f4")}


def _with_kind(name):
    return name if name.endswith((".weight", ".bias")) else f"{name}.weight"


def _v4_tensors(weights):
    found = {}
    for key, tensor in weights.items():
        for pattern, replacement in _V4_NAMES:
            key = re.sub(pattern, replacement, key)
        if not key.startswith("mtp."):
            found.setdefault(_with_kind(key), []).append(tensor)
    return {key: torch.stack(each) if "_exps" in key else each[0] for key, each in found.items()}


def _oss_settings(config):
    """Like most published files, it does not say that YaRN's bounds are unrounded."""
    return {"expert_feed_forward_length": config["intermediate_size"]}


def _gemma_settings(config):
    windowed, sharing = (
        [kind == SLIDING for kind in config["layer_types"]],
        config["num_kv_shared_layers"],
    )
    local, width = config["num_key_value_heads"], config["intermediate_size"]
    full = config["num_global_key_value_heads"]
    doubled = [width] * (len(windowed) - sharing) + [2 * width] * sharing
    values = {
        "attention.head_count_kv": [local if each else full for each in windowed]
        if full
        else local,
        "attention.shared_kv_layers": sharing,
        "attention.sliding_window_pattern": windowed,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "feed_forward_length": doubled if config["use_double_wide_mlp"] else width,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "expert_used_count": config["top_k_experts"],
    }
    for kind, ending, dim in ((FULL, "", "global_head_dim"), (SLIDING, "_swa", "head_dim")):
        values[f"rope.freq_base{ending}"] = config["rope_parameters"][kind]["rope_theta"]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            values[key + ending] = config[dim]
    return values


def _v4_settings(config):
    limits = [config["swiglu_limit"]] * config["num_hidden_layers"]
    return {
        "attention.compress_ratios": config["compress_ratios"],
        "attention.compress_rope_freq_base": float(config["compress_rope_theta"]),
        "attention.output_group_count": config["o_groups"],
        "attention.output_lora_rank": config["o_lora_rank"],
        "embedding_length_out": config["hidden_size"] * config["hc_mult"],
        "expert_gating_func": 4,
        "expert_weights_norm": True,
        "hash_layer_count": config["num_hash_layers"],
        "hyper_connection.count": config["hc_mult"],
        "hyper_connection.epsilon": config["hc_eps"],
        "hyper_connection.sinkhorn_iterations": config["hc_sinkhorn_iters"],
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }
