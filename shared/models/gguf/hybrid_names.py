"""The names that are particular to GGUF files of Qwen3-Next and Qwen 3.5."""

import re

from baton.shared.models.gguf.architectures import Config

# A recurrent layer's tensors.
RECURRENT = {
    "attn_qkv.weight": "in_proj_qkv.weight",
    "attn_gate.weight": "in_proj_z.weight",
    "ssm_in.weight": "in_proj_qkvz.weight",
    "ssm_beta.weight": "in_proj_b.weight",
    "ssm_alpha.weight": "in_proj_a.weight",
    "ssm_ba.weight": "in_proj_ba.weight",
    "ssm_conv1d.weight": "conv1d.weight",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "rates",  # The converter has turned A_log into -exp(A_log).
    "ssm_norm.weight": "norm.weight",
    "ssm_out.weight": "out_proj.weight",
}
_MTP = {
    "enorm.weight": "pre_fc_norm_embedding.weight",
    "hnorm.weight": "pre_fc_norm_hidden.weight",
    "eh_proj.weight": "fc.weight",
    "shared_head.norm.weight": "norm.weight",
}


def is_hybrid(config: Config) -> bool:
    return "linear_num_value_heads" in config


def is_recurrent(config: Config, layer: int) -> bool:
    return bool(config.get("layer_types", [])[layer : layer + 1] == ["linear_attention"])


def fused_rows(name: str, config: Config) -> dict[str, int]:
    """If a recurrent layer's tensor holds two matrices, returns their names and their rows."""
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return {
        "attn_qkv_gate.weight": {"attn_qkv.weight": 2 * keys + values, "attn_gate.weight": values},
        "ssm_beta_alpha.weight": {"ssm_beta.weight": heads, "ssm_alpha.weight": heads},
    }.get(name, {})


def as_qwens(name: str, config: Config) -> str:
    """Turns the name that DeepSeek would give a shared expert or the MTP layer into Qwen's."""
    name = name.replace(".shared_experts.", ".shared_expert.")
    if inner := re.fullmatch(rf"model\.layers\.{config['num_hidden_layers']}\.(.+)", name):
        return f"mtp.{_MTP.get(inner[1], f'layers.0.{inner[1]}')}"
    return name
