"""A very small checkpoint in memory, and the ways in which people edit and save one."""

import json
import random
import re
import shutil

import torch
from safetensors.torch import save_file

from tests.released.surface import DATA
from tests.support.tiny import random_tensors, write_json
from tests.support.tiny_configs import CONFIGS, FULL, SLIDING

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
    "vocab_size_per_layer_input": VOCABULARY,
    "top_k_experts": 2,
}
_WINDOWED = {"layer_types": [SLIDING, FULL]}
_OWN = {
    "mixtral": {"head_dim": 16},  # Without it, transformers' Mixtral fails under scaled RoPE.
    "glm_moe_dsa": {"index_topk_pattern": "FS"},
    "gpt_oss": _WINDOWED,
    "gemma4_unified_text": _WINDOWED,
    "gemma4_text": {"layer_types": [SLIDING, FULL] * 2, "num_hidden_layers": 4},
    "deepseek_v4": {"compress_ratios": [4, 128], "num_key_value_heads": 1, "o_groups": 2},
}


class Draft:
    """A checkpoint's settings and tensors, under the names that its publisher uses."""

    def __init__(self, arch, seed=0, **changes):
        small = {key: value for key, value in _SMALL.items() if key in CONFIGS[arch]}
        self.arch, self.rng = arch, random.Random(f"{arch} {seed}")
        self.config = CONFIGS[arch] | small | _OWN.get(arch, {}) | changes
        self.tensors = random_tensors(self.config, seed)
        self.embedding, self.head = EMBEDDING, HEAD
        if arch == "deepseek_v4":
            self.embedding, self.head = "embed.weight", "head.weight"
        self.tensors[self.embedding] *= 0.03  # Small inputs let a norm's epsilon matter.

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
    one_bin(
        {
            key: torch.nn.Parameter(value, value.is_floating_point())
            for key, value in strided.items()
        },
        folder,
    )


def stale(write):
    """Returns a writer that leaves other weights under the same names."""
    return lambda tensors, folder: write({k: v.flip(0) for k, v in tensors.items()}, folder)
