"""A very small checkpoint in memory, and the ways in which people edit and save one."""

import json
import random
import re
import shutil

import torch
from safetensors.torch import save_file

from tests.released.surface import DATA
from tests.support.tiny import Weights, write_json
from tests.support.tiny_configs import CONFIGS

VOCABULARY = 256  # that of the tokenizer
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_nextn_predict_layers": 0,
    "num_experts_per_tok": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mtp_num_hidden_layers": 0,
}


class Draft:
    """A checkpoint's settings and tensors, under the names that its publisher uses."""

    def __init__(self, arch, seed=0, **changes):
        small = {key: value for key, value in _SMALL.items() if key in CONFIGS[arch]}
        if arch == "mixtral":  # Without it, transformers' Mixtral fails under scaled RoPE.
            small["head_dim"] = 16
        if arch == "glm_moe_dsa":
            small["index_topk_pattern"] = "FS"
        self.arch, self.rng = arch, random.Random(f"{arch} {seed}")
        self.config = CONFIGS[arch] | small | changes
        self.tensors = Weights(self.config, seed).build()
        self.tensors[EMBEDDING] *= 0.03  # Small inputs let a norm's epsilon matter.

    def rename(self, pattern, replacement):
        self.tensors = {re.sub(pattern, replacement, k): v for k, v in self.tensors.items()}

    def save(self, folder, *writers):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(DATA / "tokenizer.json", folder / "tokenizer.json")
        (folder / "config.json").write_text(json.dumps(self.config))
        for write in writers or [one_file]:
            write(self.tensors, folder)
        return folder


def one_file(tensors, folder, name="model.safetensors"):
    if name.endswith(".bin"):
        torch.save(tensors, folder / name)
    else:
        apart = {key: value.contiguous().clone() for key, value in tensors.items()}
        save_file(apart, folder / name, metadata={"format": "pt"})


def shards(tensors, folder, name="model.safetensors", files=None):
    files = files or [name.replace(".", f"-0000{n}-of-00003.") for n in (1, 2, 3)]
    weight_map = {key: files[place % len(files)] for place, key in enumerate(tensors)}
    for file in files:
        one_file({key: tensors[key] for key in tensors if weight_map[key] == file}, folder, file)
    write_json(folder / f"{name}.index.json", {"metadata": {}, "weight_map": weight_map})


def one_bin(tensors, folder):
    one_file(tensors, folder, "pytorch_model.bin")


def bin_shards(tensors, folder):
    shards(tensors, folder, "pytorch_model.bin")


def old_bin(tensors, folder):
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def bin_of_strided_parameters(tensors, folder):
    strided = {k: v.mT.contiguous().mT if v.ndim > 1 else v for k, v in tensors.items()}
    one_bin({key: torch.nn.Parameter(value) for key, value in strided.items()}, folder)


def stale(write):
    """Returns a writer that leaves other weights under the same names."""
    return lambda tensors, folder: write({k: v.flip(0) for k, v in tensors.items()}, folder)
