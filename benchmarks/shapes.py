"""The shapes of large models as GGUF files have them, with Q4_K_M's mixture of types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

HIDDEN = 2048
Shape = tuple[int, ...]
Tensors = Iterator[tuple[str, Shape, Type]]


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    vocabulary: int
    settings: dict[str, int | list[int]]
    layer: Callable[[int, Type], Tensors]  # from its number, and its sensitive matrices' type

    def tensors(self, layers: int) -> Tensors:
        yield "token_embd.weight", (self.vocabulary, HIDDEN), Type.Q4_K
        yield "output_norm.weight", (HIDDEN,), Type.F32
        yield "output.weight", (self.vocabulary, HIDDEN), Type.Q6_K
        eighth = layers // 8
        for n in range(layers):
            favoured = not eighth <= n < 7 * layers // 8 or (n - eighth) % 3 == 2
            for name, shape, kind in self.layer(n, Type.Q6_K if favoured else Type.Q4_K):
                yield f"blk.{n}.{name}", shape, kind


def _attention(queries: int, keys: int, dim: int, finer: Type) -> Tensors:
    yield "attn_q.weight", (queries, HIDDEN), Type.Q4_K
    yield "attn_k.weight", (keys, HIDDEN), Type.Q4_K
    yield "attn_v.weight", (keys, HIDDEN), finer
    yield "attn_q_norm.weight", (dim,), Type.F32
    yield "attn_k_norm.weight", (dim,), Type.F32
    yield "attn_output.weight", (HIDDEN, 4096), Type.Q4_K


def _delta_net(finer: Type) -> Tensors:
    yield "attn_qkv.weight", (8192, HIDDEN), finer
    yield "attn_gate.weight", (4096, HIDDEN), Type.Q4_K
    yield "ssm_beta.weight", (32, HIDDEN), Type.Q4_K
    yield "ssm_alpha.weight", (32, HIDDEN), Type.Q4_K
    yield "ssm_conv1d.weight", (8192, 4), Type.F32
    yield "ssm_dt.bias", (32,), Type.F32
    yield "ssm_a", (32,), Type.F32
    yield "ssm_norm.weight", (128,), Type.F32
    yield "ssm_out.weight", (HIDDEN, 4096), Type.Q4_K


def _mlps(ending: str, count: Shape, width: int, finer: Type) -> Tensors:
    yield f"ffn_gate_{ending}.weight", (*count, width, HIDDEN), Type.Q4_K
    yield f"ffn_up_{ending}.weight", (*count, width, HIDDEN), Type.Q4_K
    yield f"ffn_down_{ending}.weight", (*count, HIDDEN, width), finer


def _qwen3(number: int, finer: Type) -> Tensors:
    yield "attn_norm.weight", (HIDDEN,), Type.F32
    yield from _attention(4096, 512, 128, finer)
    yield "ffn_norm.weight", (HIDDEN,), Type.F32
    yield "ffn_gate_inp.weight", (128, HIDDEN), Type.F32
    yield from _mlps("exps", (128,), 768, finer)


def _qwen3_5(number: int, finer: Type) -> Tensors:
    yield "attn_norm.weight", (HIDDEN,), Type.F32
    yield from _attention(8192, 512, 256, finer) if number % 4 == 3 else _delta_net(finer)
    yield "post_attention_norm.weight", (HIDDEN,), Type.F32
    yield "ffn_gate_inp.weight", (256, HIDDEN), Type.F32
    yield "ffn_gate_inp_shexp.weight", (HIDDEN,), Type.F32
    yield from _mlps("exps", (256,), 512, finer)
    yield from _mlps("shexp", (), 512, finer)


def _settings(heads: int, kv_heads: int, dim: int, experts: int, width: int) -> dict[str, int]:
    return {
        "context_length": 40_960,
        "embedding_length": HIDDEN,
        "feed_forward_length": 8 * width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": width,
    }


_HYBRID: dict[str, int | list[int]] = {
    "expert_shared_feed_forward_length": 512,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.group_count": 16,
    "ssm.inner_size": 4096,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 32,
}
MODELS = {
    "Qwen3-30B-A3B": Model("qwen3moe", 48, 151_936, {**_settings(32, 4, 128, 128, 768)}, _qwen3),
    "Qwen3.6-35B-A3B": Model(
        "qwen35moe", 40, 248_320, {**_settings(16, 2, 256, 256, 512), **_HYBRID}, _qwen3_5
    ),
}
