"""Gives a GGUF model's tensors the names of tensor_names.py, and undoes the converter's stacking
and fusing."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.models.gguf import hybrid_names, windowed_names
from baton.shared.models.gguf.architectures import Config
from baton.shared.models.gguf.container import Container
from baton.shared.models.gguf.description import ROPE_FACTORS
from baton.shared.models.gguf.header import TensorInfo, row_bytes
from baton.shared.models.stored_tensor import StoredTensor

_Named = Iterator[tuple[str, StoredTensor]]

_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    **windowed_names.OUTER,
}
_MATRICES = "gate", "up", "down"
_WEIGHTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{matrix}": f"mlp.{matrix}_proj" for matrix in _MATRICES},
    **{f"ffn_{matrix}_shexp": f"mlp.shared_experts.{matrix}_proj" for matrix in _MATRICES},
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.eh_proj": "eh_proj",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}
_IN_LAYER = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in _WEIGHTS.items()} | {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "indexer.k_norm.bias": "self_attn.indexer.k_norm.bias",
}
# For each setting, the biases that it implies.
_BIASES = {
    "attention_bias": [f"attn_{x}.bias" for x in ("q", "k", "v", "qkv", "output")],
    "mlp_bias": [f"ffn_{matrix}.bias" for matrix in _MATRICES],
}
# The matrices that each entry of a stack holds, one below the other. {} is an expert or a head.
_STACKS = {
    **{f"ffn_{matrix}_exps.weight": [f"mlp.experts.{{}}.{matrix}_proj"] for matrix in _MATRICES},
    "ffn_gate_up_exps.weight": ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
    "attn_k_b.weight": ["self_attn.k_b_proj.{}"],
    "attn_v_b.weight": ["self_attn.v_b_proj.{}"],
}
_EXPERT_BIASES = {f"ffn_{x}_exps.bias": f"mlp.experts.{{}}.{x}_proj.bias" for x in _MATRICES}
_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d+)\.weight")  # in Mixtral's first files
# For these, the converter puts the two rows that RoPE turns together next to each other.
_PAIRED = "llama", "mixtral", "granite", "granitemoe"
# Baton computes its own scales for activations and the KV cache at run time, and DeepSeek-V4 uses
# exp_probs_b_vl only to route the tokens of images.
_UNUSED = ".input_scale", ".k_scale", ".v_scale", ".exp_probs_b_vl.bias"


def named(model: Container) -> dict[str, StoredTensor]:
    """Returns the model's vectors and matrices, and refuses a tensor that it does not know."""
    config = model.config
    found: dict[str, StoredTensor] = {}
    for file, info in model.tensors.values():
        stem, _, kind = info.name.rpartition(".")
        is_scaled = f"{stem.split('.', 2)[-1]}.scale" not in windowed_names.in_layer(config)
        is_scale = is_scaled and kind == "scale" and f"{stem}.weight" in model.tensors
        if is_scale or info.name.endswith(_UNUSED):
            continue
        scale = _scale(model, f"{stem}.scale", info) if is_scaled and kind == "weight" else None
        whole = StoredTensor(
            file.name, info.name, info.shape, info.dtype, offset=info.offset, scale=scale
        )
        for name, tensor in _parts(whole, config):
            if name in found:
                raise SetupError(f"{file}: {found[name].name} and {info.name} are the same weight.")
            is_rotated = name.split(".")[-2] in ("q_proj", "k_proj")
            is_paired = is_rotated and config["model_type"] in _PAIRED
            found[name] = replace(tensor, paired_rows=config["head_dim"]) if is_paired else tensor
    return found


def _scale(model: Container, name: str, weight: TensorInfo) -> tuple[str, int] | None:
    """Returns the place of a weight's factors, if it has any. A stack has one for each matrix. The
    converter writes them beside NVFP4 and FP8."""
    if name not in model.tensors:
        return None
    file, scale = model.tensors[name]
    count = math.prod(weight.shape[:-2])
    if (scale.dtype, scale.shape) != ("F32", (count,)):
        raise SetupError(f"{file}: the tensor {name} must be F32 of shape [{count}].")
    return file.name, scale.offset


def _parts(tensor: StoredTensor, config: Config) -> _Named:
    if tensor.name in _OUTER:
        yield _OUTER[tensor.name], tensor
    elif layer := _LAYER.fullmatch(tensor.name):
        number = int(layer[1])
        # Some files have a copy of an indexer in each layer that shares its picks.
        shares = config.get("indexer_types", [])[number : number + 1] == ["shared"]
        if shares and layer[2].startswith("indexer."):
            return
        config = config | config.get("per_layer_config", {}).get(str(number), {})
        is_recurrent = hybrid_names.is_recurrent(config, number)
        read = _parts_in_recurrent_layer if is_recurrent else _parts_in_layer
        is_hybrid = hybrid_names.is_hybrid(config)
        for usual, part in read(layer[2], tensor, config):
            if name := windowed_names.adjusted(usual, number, config):
                yield hybrid_names.as_qwens(name, config) if is_hybrid else name, part
    elif tensor.name != ROPE_FACTORS:  # That one is part of the configuration.
        raise _unknown(tensor)


def _parts_in_recurrent_layer(name: str, tensor: StoredTensor, config: Config) -> _Named:
    if name in hybrid_names.RECURRENT:
        yield f"linear_attn.{hybrid_names.RECURRENT[name]}", tensor
    elif rows := hybrid_names.fused_rows(name, config):
        for part_name, part in zip(rows, _split(tensor, list(rows.values())), strict=True):
            yield from _parts_in_recurrent_layer(part_name, part, config)
    else:
        yield from _parts_in_layer(name, tensor, config)


def _parts_in_layer(name: str, tensor: StoredTensor, config: Config) -> _Named:
    stem, _, kind = name.rpartition(".")
    is_bias = any(config.get(key) and name in names for key, names in _BIASES.items())
    if own := windowed_names.in_layer(config).get(name):
        yield own, tensor
    elif name == "ffn_gate_inp.weight" and config["model_type"] == "granitemoe":
        yield "mlp.router.weight", tensor
    elif name == "ffn_gate_inp_shexp.weight":  # Its one row is stored as a vector.
        yield "mlp.shared_expert_gate.weight", replace(tensor, shape=(1, math.prod(tensor.shape)))
    elif name in _IN_LAYER:
        yield _IN_LAYER[name], tensor
    elif name in _STACKS:
        yield from _unstacked(tensor, _STACKS[name])
    elif name in _EXPERT_BIASES and config["model_type"] == "gpt_oss":
        yield from _vectors(tensor, _EXPERT_BIASES[name])
    elif expert := _ONE_EXPERT.fullmatch(name):
        yield f"mlp.experts.{expert[2]}.{expert[1]}_proj.weight", tensor
    elif stem == "attn_qkv" and (kind == "weight" or is_bias) and "head_dim" in config:
        yield from _queries_keys_and_values(tensor, kind, config)
    elif is_bias:
        yield f"{_WEIGHTS[stem]}.bias", tensor
    else:
        raise _unknown(tensor)


def _unstacked(tensor: StoredTensor, names: list[str]) -> _Named:
    if len(tensor.shape) != 3 or tensor.shape[1] % len(names):
        raise _misshapen(tensor, "a stack of matrices")
    rows = tensor.shape[1] // len(names)
    for number in range(tensor.shape[0]):
        for place, name in enumerate(names):
            first = (number * len(names) + place) * rows
            yield f"{name.format(number)}.weight", _rows(tensor, first, rows)


def _vectors(tensor: StoredTensor, name: str) -> _Named:
    if len(tensor.shape) != 2:
        raise _misshapen(tensor, "a stack of vectors")
    for number in range(tensor.shape[0]):
        yield name.format(number), replace(_rows(tensor, number, 1), shape=tensor.shape[1:])


def _queries_keys_and_values(tensor: StoredTensor, kind: str, config: Config) -> _Named:
    """Splits a fused weight or bias."""
    is_gated = hybrid_names.is_hybrid(config)
    queries = config["num_attention_heads"] * config["head_dim"] * (1 + is_gated)
    keys = config["num_key_value_heads"] * config["head_dim"]
    matrix = tensor if kind == "weight" else replace(tensor, shape=(*tensor.shape, 1))
    for x, part in zip("qkv", _split(matrix, [queries, keys, keys]), strict=True):
        yield f"self_attn.{x}_proj.{kind}", replace(part, shape=part.shape[: len(tensor.shape)])


def _split(matrix: StoredTensor, counts: list[int]) -> list[StoredTensor]:
    if matrix.shape[:-1] != (sum(counts),):
        raise _misshapen(matrix, f"a matrix of {sum(counts)} rows")
    return [_rows(matrix, sum(counts[:n]), count) for n, count in enumerate(counts)]


def _rows(tensor: StoredTensor, first: int, count: int) -> StoredTensor:
    """Returns a run of a tensor's rows as a matrix of its own."""
    assert tensor.offset is not None
    width = tensor.shape[-1]
    offset = tensor.offset + first * row_bytes(tensor.dtype, width)
    matrix = first // tensor.shape[-2]
    scale = tensor.scale and (tensor.scale[0], tensor.scale[1] + row_bytes("F32", matrix))
    return replace(tensor, shape=(count, width), offset=offset, scale=scale)


def _unknown(tensor: StoredTensor) -> SetupError:
    return SetupError(f"{tensor.file}: the tensor {tensor.name} is not supported.")


def _misshapen(tensor: StoredTensor, expected: str) -> SetupError:
    return SetupError(
        f"{tensor.file}: the tensor {tensor.name} has shape {list(tensor.shape)}, but must be "
        f"{expected}."
    )
