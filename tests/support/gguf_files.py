"""Writes tiny.py's checkpoints as GGUF files, in the way of llama.cpp's converter."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from baton.shared.models.hub import locate
from tests.support import gguf_hybrid as hybrid
from tests.support import gguf_windowed as windowed
from tests.support import tiny

VOCABULARY = 2051
ARCHITECTURES = {
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "glm4_moe": "glm4moe",
    "glm_moe_dsa": "glm-dsa",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "llama": "llama",
    "mixtral": "llama",
    "minimax_m2": "minimax-m2",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
# The gguf package's map of names lacks these, or has them only for other architectures.
NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "eh_proj": "nextn.eh_proj",
    "embed_tokens": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}
EXPERT_MATRICES = {"w1": "gate", "w3": "up", "w2": "down"}


@functools.cache
def small_tokenizer():
    """SmolLM2's tokenizer.json, with only its first tokens."""
    spec = json.loads((locate(tiny.TOKENIZER, weights=False) / "tokenizer.json").read_bytes())
    vocab = {text: token for text, token in spec["model"]["vocab"].items() if token < VOCABULARY}
    pairs = (merge.split(" ") for merge in spec["model"]["merges"])
    merges = [f"{a} {b}" for a, b in pairs if {a, b, a + b} <= vocab.keys()]
    spec["model"] |= {"vocab": vocab, "merges": merges}
    return spec


def tokenizer_metadata(spec, pre):
    """The keys of a byte-level tokenizer.json."""
    added = {token["id"]: token for token in spec["added_tokens"]}
    texts = {token: text for text, token in spec["model"]["vocab"].items()}
    texts |= {token: each["content"] for token, each in added.items()}
    merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [texts[token] for token in range(len(texts))],
        "tokenizer.ggml.token_type": [
            (3 if added[token]["special"] else 4) if token in added else 1
            for token in range(len(texts))
        ],
        "tokenizer.ggml.merges": merges,
    }


def write_file(path, metadata, tensors=None, **splitting):
    """Writes metadata, in which None leaves a key out, and tensors, each of which is an array of
    fp32 or a pair of a type and the bytes of its rows. Returns the first file."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in (tensors or {}).items():
        dtype, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=dtype and Type[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def random_blocks(dtype, count, seed=0):
    """Returns blocks of random bytes, but only such as have finite weights."""
    size = gguf.GGML_QUANT_SIZES[Type[dtype]][1]
    blocks = np.random.default_rng(seed).integers(256, size=(2 * count + 64, size), dtype=np.uint8)
    if dtype == "NVFP4":
        blocks[:, :4] &= 0x7F  # Its scales have no sign.
    with np.errstate(all="ignore"):
        return blocks[np.isfinite(gguf.dequantize(blocks, Type[dtype])).all(1)][:count]


@functools.cache
def _plausible_blocks(dtype):
    """Returns blocks whose weights are centred, and of the size of a tiny model's."""
    blocks = random_blocks(dtype, 8000)
    weights = gguf.dequantize(blocks, Type[dtype]).astype(np.float64)
    spread = weights.std(1)
    return blocks[(spread > 0.02) & (spread < 0.12) & (abs(weights.mean(1)) < spread / 2)]


def quantized(matrix, dtype, rng):
    """Returns the bytes of a matrix's rows. The gguf package cannot round to some types, and for
    those the weights are drawn anew."""
    try:
        return gguf.quantize(matrix, Type[dtype]).view(np.uint8)
    except NotImplementedError:
        blocks = matrix.shape[-1] // gguf.GGML_QUANT_SIZES[Type[dtype]][0]
        chosen = rng.choice(_plausible_blocks(dtype), (*matrix.shape[:-1], blocks))
        return chosen.reshape(*matrix.shape[:-1], -1)


@dataclass
class TinyModel:
    """A checkpoint, and its GGUF form. `tensors` has the values that `weights` has, and `places`
    has for each of them the index of each value in the concatenation of `weights`."""

    config: dict
    weights: dict
    metadata: dict
    tensors: dict
    places: dict

    @classmethod
    def of(cls, arch, split_mla=True, **changes):
        config = _config(arch) | changes
        weights = tiny.random_tensors(config, seed=0)
        if config["tie_word_embeddings"]:
            del weights["lm_head.weight"]
        values = torch.cat([each.flatten() for each in weights.values()])
        runs = torch.arange(len(values)).split([each.numel() for each in weights.values()])
        numbered = {
            name: run.view_as(weights[name]) for name, run in zip(weights, runs, strict=True)
        }
        if arch in windowed.ARCHITECTURES:
            places = windowed.converted(numbered, config)
            tensors = windowed.extra_tensors(config) | {
                name: values[at].numpy().astype("i4" if "tid2eid" in name else "f4")
                for name, at in places.items()
            }
        elif "layer_types" in config:
            numbered, places = hybrid.converted(numbered, config)
            places |= _converted(numbered, config, split_mla)
            tensors = {name: hybrid.stored(name, values[at]).numpy() for name, at in places.items()}
        else:
            places = _converted(numbered, config, split_mla)
            tensors = {name: values[at].numpy() for name, at in places.items()}
        return cls(config, weights, _metadata(config, split_mla), tensors, places)

    def quantize(self, choose):
        """Gives each matrix the type that `choose` returns for its name and width, and gives the
        checkpoint the weights that then result."""
        values, rng = (
            torch.cat([w.flatten() for w in self.weights.values()]),
            np.random.default_rng(0),
        )
        for name, tensor in self.tensors.items():
            if tensor.ndim > 1 and not re.search("gate_inp|conv1d|tid2eid|bias", name):
                dtype = choose(name, tensor.shape[-1])
                self.tensors[name] = dtype, (data := quantized(tensor, dtype, rng))
                values[self.places[name]] = torch.from_numpy(gguf.dequantize(data, Type[dtype]))
        runs = values.split([each.numel() for each in self.weights.values()])
        for weight, run in zip(self.weights.values(), runs, strict=True):
            weight.copy_(run.view_as(weight))
        return self

    def write(self, path, **splitting):
        return write_file(path, self.metadata, self.tensors, **splitting)

    def write_checkpoint(self, folder):
        folder.mkdir()
        save_file(self.weights, folder / "model.safetensors", metadata={"format": "pt"})
        tiny.write_json(folder / "config.json", self.config)
        tiny.write_json(folder / "tokenizer.json", small_tokenizer())
        return folder


def _config(arch):
    config = tiny.CONFIGS[arch] | {"vocab_size": VOCABULARY} | windowed.FIXED.get(arch, {})
    config |= {"index_topk_pattern": "FS"} if arch == "glm_moe_dsa" else {}
    config |= {"vocab_size_per_layer_input": VOCABULARY} if arch == "gemma4_text" else {}
    if arch in windowed.ARCHITECTURES:
        return config
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:2]
    return config | {"num_hidden_layers": 2}


def _has_mtp(config):
    with_mtp = "deepseek_v32", "glm4_moe", "glm_moe_dsa", "qwen3_5_moe_text"
    return config["model_type"] in with_mtp


def _metadata(config, split_mla):
    values = {theirs: config[ours] for ours, theirs in KEYS.items() if ours in config}
    if "expert_count" not in values:
        del values["expert_used_count"]
    values["block_count"] = config["num_hidden_layers"] + _has_mtp(config)
    values["nextn_predict_layers"] = 1 if _has_mtp(config) else None
    values["rope.freq_base"] = float(config.get("rope_theta", 0))
    if "head_dim" in config:
        values["attention.key_length"] = values["attention.value_length"] = config["head_dim"]
    rope = config.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) in ("linear", "yarn"):
        values["rope.scaling.type"], values["rope.scaling.factor"] = kind, float(rope["factor"])
        values["rope.scaling.original_context_length"] = rope.get(
            "original_max_position_embeddings"
        )
    if "kv_lora_rank" in config:
        rank, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
        ending = "_mla" if split_mla else ""
        values["attention.key_length"], values["attention.value_length"] = rank + rotary, rank
        values[f"attention.key_length{ending}"] = config["qk_nope_head_dim"] + rotary
        values[f"attention.value_length{ending}"] = config["v_head_dim"]
        values["attention.head_count_kv"] = 1 if split_mla else config["num_attention_heads"]
        values["expert_gating_func"] = {"softmax": 1, "sigmoid": 2}[config["scoring_func"]]
        values["expert_weights_norm"] = config["norm_topk_prob"] or None
        values["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.get("mscale_all_dim", 0) or None
    if config["model_type"] in windowed.ARCHITECTURES:
        values |= windowed.settings(config)
    elif "layer_types" in config:
        values["full_attention_interval"], values["rope.dimension_count"] = (
            2,
            config["head_dim"] // 4,
        )
        values["ssm.inner_size"] = (
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )
    if pattern := config.get("index_topk_pattern"):
        values["attention.indexer.types"] = [each == "F" for each in pattern]
    if config["model_type"] in ("glm4_moe", "minimax_m2"):
        values["rope.dimension_count"] = config["head_dim"] // 2
        values["expert_weights_norm"] = config.get("norm_topk_prob")
        values.setdefault("expert_feed_forward_length", config["intermediate_size"])
    name = (ARCHITECTURES | windowed.ARCHITECTURES)[config["model_type"]]
    return {
        "general.architecture": name,
        **{f"{name}.{key}": value for key, value in values.items()},
        **tokenizer_metadata(small_tokenizer(), "smollm"),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": "{% for each in messages %}{{ each.content }}{% endfor %}",
    }


def _converted(weights, config, split_mla):
    name = ARCHITECTURES[config["model_type"]]
    known = {text: arch for arch, text in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[{"deepseek32": "deepseek2"}.get(name, name)], 8)
    found, experts = {}, {}
    for key, tensor in weights.items():
        key = key.replace("e_score_correction_bias", "e_score_correction.bias")
        layer, inner, kind = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(\w+)", key).groups()
        if layer and int(layer) >= config["num_hidden_layers"] + _has_mtp(config):
            continue
        if expert := re.search(r"experts\.\d+\.(w\d|gate|up|down)", inner):
            matrix = EXPERT_MATRICES.get(expert[1], expert[1])
            experts.setdefault(f"blk.{layer}.ffn_{matrix}_exps.weight", []).append(tensor)
        elif inner.endswith("input_linear"):
            for matrix, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                found[f"blk.{layer}.ffn_{matrix}_exps.weight"] = half
        elif inner.endswith("kv_b_proj") and split_mla:
            heads = tensor.unflatten(0, (config["num_attention_heads"], -1))
            keys, values = heads.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1)
            found[f"blk.{layer}.attn_k_b.weight"] = keys.transpose(1, 2)
            found[f"blk.{layer}.attn_v_b.weight"] = values
        elif layer and inner in NAMES:
            found[f"blk.{layer}.{NAMES[inner]}.{kind}"] = tensor
        else:
            if name in ("llama", "granite", "granitemoe") and inner.endswith(("q_proj", "k_proj")):
                dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
                tensor = tensor.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
            found[names.get_name(key, try_suffixes=(".weight", ".bias"))] = tensor
    return found | {key: torch.stack(each) for key, each in experts.items()}
