"""Writes random weights of a large model's shape as a GGUF file."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from baton.shared.models.hub import locate
from benchmarks.shapes import Model, Shape

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Where a block has its fp16 factors, and values that give its weights a mean of zero and a
# deviation of about 0.02 if all other bytes are random.
FACTORS = {Type.Q4_K: {0: 8e-5, 2: 7.5 * 8e-5}, Type.Q6_K: {208: 1.5e-5}}


def write(path: Path, model: Model, layers: int) -> None:
    out, tensors = gguf.GGUFWriter(path, model.architecture), list(model.tensors(layers))
    _add_config(out, model, layers)
    _add_tokenizer(out, model.vocabulary)
    for name, shape, kind in tensors:
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        out.add_tensor_info(name, stored, np.dtype("u1"), int(np.prod(stored)), kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, shape, kind in tensors:
        values = _random(rng, shape, kind)
        out.write_tensor_data(-0.1 * values if name.endswith("ssm_a") else values)  # rates of decay
    out.close()


def _random(rng: np.random.Generator, shape: Shape, kind: Type) -> np.ndarray:
    if kind == Type.F32:
        return np.ones(shape, "f4") if len(shape) == 1 else 0.02 * rng.standard_normal(shape, "f4")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    blocks = rng.bit_generator.random_raw(count * size // 8).view("f2").reshape(count, -1)
    for place, value in FACTORS[kind].items():
        blocks[:, place // 2] = value
    return blocks.view("u1")


def _add_config(out: gguf.GGUFWriter, model: Model, layers: int) -> None:
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    out.add_block_count(layers)
    out.add_rope_freq_base(1e6)
    out.add_layer_norm_rms_eps(1e-6)
    for key, value in model.settings.items():
        if isinstance(value, list):
            out.add_array(f"{model.architecture}.{key}", value)
        else:
            out.add_uint32(f"{model.architecture}.{key}", value)


def _add_tokenizer(out: gguf.GGUFWriter, size: int) -> None:
    """A small model's tokenizer stands in for Qwen's, with unused tokens to fill the vocabulary."""
    spec = json.loads((locate(TOKENIZER, weights=False) / "tokenizer.json").read_bytes())
    vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
    kinds = dict.fromkeys(vocabulary.values(), gguf.TokenType.NORMAL)
    kinds |= {token["id"]: gguf.TokenType.CONTROL for token in spec["added_tokens"]}
    texts = {number: text for text, number in vocabulary.items()}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([texts.get(n, f"[PAD{n}]") for n in range(size)])
    out.add_token_types([kinds.get(n, gguf.TokenType.UNUSED) for n in range(size)])
    out.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    out.add_eos_token_id(vocabulary["<|im_end|>"])
    out.add_add_bos_token(False)
