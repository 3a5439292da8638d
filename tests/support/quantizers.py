"""Quantised copies of a tiny checkpoint, in each publisher's format.

Usage: python -m tests.support.quantizers MODEL OUT_DIR, which prints the folder of a W8A8 copy.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import write_json, write_shards


def is_linear(name, tensor):
    kept = ("embed_tokens", "head.weight", "mlp.gate.", "expert_gate", "weights_proj", "eh_proj")
    return tensor.ndim == 2 and not any(part in name for part in kept)


def fp8(layer, weight):
    """Returns the tensors to store, and the weight that they stand for."""
    values, exact = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(*(-(-size // 128) for size in weight.shape))
    for i in range(scales.shape[0]):
        for j in range(scales.shape[1]):
            block = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            scales[i, j] = weight[block].abs().max() / 448 * 2 ** (i + j)  # unlike its neighbours'
            values[block] = weight[block] / scales[i, j]
            exact[block] = values[block].float() * scales[i, j]
    return {f"{layer}.weight": values, f"{layer}.weight_scale_inv": scales}, exact


def compressed_tensors(layer, weight):
    scale = weight.abs().amax(1, keepdim=True) / 127.5
    values = (weight / scale).round().clamp(-128, 127).to(torch.int8)
    return {f"{layer}.weight": values, f"{layer}.weight_scale": scale}, values * scale


def ascend(layer, weight):
    if "kv_b_proj" in layer:
        return {f"{layer}.weight": weight}, weight
    stored, exact = compressed_tensors(layer, weight)
    if "self_attn" not in layer:
        return stored | {f"{layer}.weight_offset": torch.zeros(len(weight), 1)}, exact
    values, input_scale, offset = stored[f"{layer}.weight"], 0.04, 9
    product = stored[f"{layer}.weight_scale"].flatten() * input_scale
    return {
        f"{layer}.weight": values,
        f"{layer}.input_scale": torch.tensor([input_scale]),
        f"{layer}.input_offset": torch.tensor([float(offset)]),
        f"{layer}.deq_scale": product.view(torch.int32).long() if "o_proj" in layer else product,
        f"{layer}.quant_bias": (-offset * values.sum(1)).int(),
    }, exact


def shift_norms(stored):
    """Outlier smoothing: a norm gains a bias, which the layer after it takes off again."""
    for norm in [name for name in stored if name.endswith("q_a_layernorm.weight")]:
        layer = norm.replace("q_a_layernorm.weight", "q_b_proj")
        shift = stored[norm.replace("weight", "bias")] = torch.linspace(-1, 1, len(stored[norm]))
        steps = stored[f"{layer}.weight"].float() @ shift / stored[f"{layer}.input_scale"]
        stored[f"{layer}.quant_bias"] -= steps.round().int()


def keep_original_norms(stored):
    """Older exporters store the smoothed norm under `.module`, beside the original."""
    for name in [name for name in stored if name.endswith("input_layernorm.weight")]:
        stored[name.replace(".weight", ".module.weight")] = stored[name]
        stored[name] = stored[name] * torch.linspace(0.2, 3, len(stored[name]))


INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
SETTINGS = {
    fp8: {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    compressed_tensors: {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": INT8 | {"strategy": "channel", "dynamic": False},
                "input_activations": INT8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def is_any_linear(name, tensor):
    """Counts the head and the routers too."""
    return tensor.ndim == 2 and "embed_tokens" not in name


def quantize_checkpoint(model, scheme, out, chosen=is_linear):
    """Returns the folders of the quantised checkpoint and of its dequantised twin. `scheme` is a
    function of this module or a format of packers.py."""
    stored, exact = {}, {}
    for shard in sorted(Path(model).glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            layer = name.removesuffix(".weight")
            made = scheme(layer, tensor) if chosen(name, tensor) else ({name: tensor}, tensor)
            stored |= made[0]
            exact[name] = made[1]
    no_weights = shutil.ignore_patterns("model*")
    folder, twin = (shutil.copytree(model, out / name, ignore=no_weights) for name in ("q", "twin"))
    write_shards(exact, twin)
    if scheme is ascend:
        shift_norms(stored)
        keep_original_norms(stored)
        kinds = {True: "W8A8", False: "W8A8_DYNAMIC"}
        labels = {
            name: kinds["self_attn" in name] if tensor.dtype == torch.int8 else "FLOAT"
            for name, tensor in stored.items()
        }
        write_json(folder / "quant_model_description.json", labels)
        save_file(stored, folder / "quant_model_weight_w8a8_dynamic.safetensors")
    else:
        write_shards(dict(sorted(stored.items())), folder)
        config = json.loads((folder / "config.json").read_text())
        settings = SETTINGS.get(scheme) or scheme.settings
        write_json(folder / "config.json", config | {"quantization_config": settings})
    return folder, twin


if __name__ == "__main__":
    print(quantize_checkpoint(sys.argv[1], ascend, Path(sys.argv[2]))[0])
