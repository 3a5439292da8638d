"""What llama.cpp's converter does to the tensors of Qwen3-Next and Qwen 3.5."""

import torch

_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_MTP["norm"] = "shared_head.norm"


def converted(weights, config):
    """Returns the tensors that are converted as any model's are, and the others in GGUF's form."""
    usual, found, last = {}, {}, f"model.layers.{config['num_hidden_layers']}"
    for key, tensor in weights.items():
        if key.startswith("mtp.layers.0"):
            key = key.replace("mtp.layers.0", last)
        elif key.startswith("mtp."):
            key = f"{last}.{_MTP[key.split('.')[1]]}.weight"
        if key.startswith(last) and config["model_type"] != "qwen3_5_moe_text":
            continue
        if "shared_expert_gate" in key:
            found[f"blk.{key.split('.')[2]}.ffn_gate_inp_shexp.weight"] = tensor[0]
        elif "linear_attn" not in key:
            usual[key] = tensor
    inner = {key.split(".")[4]: each for key, each in weights.items() if "linear_attn" in key}
    return usual, found | {f"blk.0.{k}": v for k, v in _delta_net(inner, config).items()}


def _delta_net(tensors, config):
    heads, is_next = config["linear_num_key_heads"], config["model_type"] == "qwen3_next"
    keys = heads * config["linear_key_head_dim"]
    ratio = config["linear_num_value_heads"] // heads

    def tiled(tensor, first=0):
        values = tensor[first:].unflatten(0, (heads, ratio, -1)).transpose(0, 1).flatten(0, 2)
        return tensor if is_next else torch.cat((tensor[:first], values))

    found = {
        "ssm_conv1d.weight": tiled(tensors["conv1d"][:, 0], 2 * keys),
        "ssm_a": tiled(tensors["A_log"]),
        "ssm_dt.bias": tiled(tensors["dt_bias"]),
        "ssm_norm.weight": tensors["norm"],
        "ssm_out.weight": tiled(tensors["out_proj"].T).T,
    }
    if not is_next:
        return found | {
            "attn_qkv.weight": tiled(tensors["in_proj_qkv"], 2 * keys),
            "attn_gate.weight": tiled(tensors["in_proj_z"]),
            "ssm_beta.weight": tiled(tensors["in_proj_b"]),
            "ssm_alpha.weight": tiled(tensors["in_proj_a"]),
        }
    widths = [keys // heads] * 2 + [ratio * config["linear_value_head_dim"]] * 2
    parts = tensors["in_proj_qkvz"].unflatten(0, (heads, -1)).split(widths, 1)
    *qkv, gates = (part.flatten(0, 1) for part in parts)
    return found | {
        "attn_qkv.weight": torch.cat(qkv),
        "attn_gate.weight": gates,
        "ssm_ba.weight": tensors["in_proj_ba"],
    }


def stored(name, values):
    if name.endswith("ssm_a"):
        return -values.double().exp().float()
    return values + 1 if name.endswith("norm.weight") and "ssm_norm" not in name else values
