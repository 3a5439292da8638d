"""Writes random weights of a large model's shape as a GGUF file."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from baton.shared.models.hub import locate
from benchmarks.shapes import Model, Shape

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Where a block has its factors, and values that give its weights a mean of zero and a
# deviation of about 0.02 if all other bytes are random.
FACTORS: dict[Type, dict[int, np.generic]] = {
    Type.MXFP4: {0: np.uint8(127 - 7)},
    Type.Q4_K: {0: np.float16(8e-5), 2: np.float16(7.5 * 8e-5)},
    Type.Q6_K: {208: np.float16(1.5e-5)},
    Type.Q8_0: {0: np.float16(2.7e-4)},
}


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
        if name.endswith("ssm_a"):  # rates of decay
            values *= -0.1
        elif name.endswith(".bias") and "ssm" not in name:  # Large ones would decide the routing.
            values[:] = 0
        out.write_tensor_data(values)
    out.close()


def _random(rng: np.random.Generator, shape: Shape, kind: Type) -> np.ndarray:
    if kind == Type.F32:
        return np.ones(shape, "f4") if len(shape) == 1 else 0.02 * rng.standard_normal(shape, "f4")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    blocks = rng.bit_generator.random_raw(count * size // 8).view("u1").reshape(count, -1)
    for place, value in FACTORS[kind].items():
        blocks[:, place : place + value.itemsize] = np.frombuffer(value.tobytes(), "u1")
    if kind == Type.Q8_0:  # No quantiser writes -128, and the peers' kernels cannot negate it.
        codes = blocks[:, 2:].view("i1")
        np.maximum(codes, -127, out=codes)
    return blocks


def _add_config(out: gguf.GGUFWriter, model: Model, layers: int) -> None:
    out.add_file_type(gguf.LlamaFileType[f"MOSTLY_{model.mixture}"])
    out.add_block_count(layers)
    out.add_embedding_length(model.hidden)
    for key, value in model.settings.items():
        kind = gguf.GGUFValueType.get_type(value)
        unsigned = gguf.GGUFValueType.UINT32 if isinstance(value, int) else kind
        out.add_key_value(f"{model.architecture}.{key}", value, unsigned)


def _add_tokenizer(out: gguf.GGUFWriter, size: int) -> None:
    """A small model's tokenizer stands in, with unused tokens to fill the vocabulary."""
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
