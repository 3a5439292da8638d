"""Writes random weights of Qwen3-30B-A3B's shape as a GGUF file with Q4_K_M's mixture of types."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from baton.shared.models.hub import locate

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, VOCABULARY, HIDDEN = 48, 151_936, 2048
HEADS, KV_HEADS, HEAD_DIM = 32, 4, 128
EXPERTS, CHOSEN, EXPERT_WIDTH = 128, 8, 768
# Where a block has its fp16 factors, and values that give its weights a mean of zero and a
# deviation of about 0.02 if all other bytes are random.
FACTORS = {Type.Q4_K: {0: 8e-5, 2: 7.5 * 8e-5}, Type.Q6_K: {208: 1.5e-5}}

Shape = tuple[int, ...]


def write(path: Path, layers: int = LAYERS) -> None:
    out, tensors = gguf.GGUFWriter(path, "qwen3moe"), list(_tensors(layers))
    _add_config(out, layers)
    _add_tokenizer(out)
    for name, shape, kind in tensors:
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        out.add_tensor_info(f"{name}.weight", stored, np.dtype("u1"), int(np.prod(stored)), kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for _, shape, kind in tensors:
        out.write_tensor_data(_random(rng, shape, kind))
    out.close()


def _tensors(layers: int) -> Iterator[tuple[str, Shape, Type]]:
    yield "token_embd", (VOCABULARY, HIDDEN), Type.Q4_K
    yield "output_norm", (HIDDEN,), Type.F32
    yield "output", (VOCABULARY, HIDDEN), Type.Q6_K
    eighth = layers // 8
    for n in range(layers):
        favoured = not eighth <= n < 7 * layers // 8 or (n - eighth) % 3 == 2
        finer = Type.Q6_K if favoured else Type.Q4_K
        for name, shape, kind in (
            ("attn_norm", (HIDDEN,), Type.F32),
            ("attn_q", (HEADS * HEAD_DIM, HIDDEN), Type.Q4_K),
            ("attn_k", (KV_HEADS * HEAD_DIM, HIDDEN), Type.Q4_K),
            ("attn_v", (KV_HEADS * HEAD_DIM, HIDDEN), finer),
            ("attn_q_norm", (HEAD_DIM,), Type.F32),
            ("attn_k_norm", (HEAD_DIM,), Type.F32),
            ("attn_output", (HIDDEN, HEADS * HEAD_DIM), Type.Q4_K),
            ("ffn_norm", (HIDDEN,), Type.F32),
            ("ffn_gate_inp", (EXPERTS, HIDDEN), Type.F32),
            ("ffn_gate_exps", (EXPERTS, EXPERT_WIDTH, HIDDEN), Type.Q4_K),
            ("ffn_up_exps", (EXPERTS, EXPERT_WIDTH, HIDDEN), Type.Q4_K),
            ("ffn_down_exps", (EXPERTS, HIDDEN, EXPERT_WIDTH), finer),
        ):
            yield f"blk.{n}.{name}", shape, kind


def _random(rng: np.random.Generator, shape: Shape, kind: Type) -> np.ndarray:
    if kind == Type.F32:
        return np.ones(shape, "f4") if len(shape) == 1 else 0.02 * rng.standard_normal(shape, "f4")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // weights
    blocks = rng.bit_generator.random_raw(count * size // 8).view("f2").reshape(count, -1)
    for place, value in FACTORS[kind].items():
        blocks[:, place // 2] = value
    return blocks.view("u1")


def _add_config(out: gguf.GGUFWriter, layers: int) -> None:
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    out.add_block_count(layers)
    out.add_context_length(40_960)
    out.add_embedding_length(HIDDEN)
    out.add_feed_forward_length(CHOSEN * EXPERT_WIDTH)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_key_length(HEAD_DIM)
    out.add_value_length(HEAD_DIM)
    out.add_rope_freq_base(1e6)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_expert_count(EXPERTS)
    out.add_expert_used_count(CHOSEN)
    out.add_expert_feed_forward_length(EXPERT_WIDTH)


def _add_tokenizer(out: gguf.GGUFWriter) -> None:
    """A small model's tokenizer stands in for Qwen's, with unused tokens to fill the vocabulary."""
    spec = json.loads((locate(TOKENIZER, weights=False) / "tokenizer.json").read_bytes())
    vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
    kinds = dict.fromkeys(vocabulary.values(), gguf.TokenType.NORMAL)
    kinds |= {token["id"]: gguf.TokenType.CONTROL for token in spec["added_tokens"]}
    texts = {number: text for text, number in vocabulary.items()}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([texts.get(n, f"[PAD{n}]") for n in range(VOCABULARY)])
    out.add_token_types([kinds.get(n, gguf.TokenType.UNUSED) for n in range(VOCABULARY)])
    out.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    out.add_eos_token_id(vocabulary["<|im_end|>"])
    out.add_add_bos_token(False)
