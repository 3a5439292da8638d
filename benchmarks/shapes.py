"""The shapes of large models as GGUF files have them, with their usual mixtures of types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

HIDDEN = 2048  # of both Qwens
Shape = tuple[int, ...]
Settings = dict[str, int | float | str | list[int]]
Tensors = Iterator[tuple[str, Shape, Type]]


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    vocabulary: int
    settings: Settings
    layer: Callable[[int, Type], Tensors]  # from its number, and its sensitive matrices' type
    hidden: int = HIDDEN
    mixture: str = "Q4_K_M"  # as llama-quantize calls it
    embedding_type: Type = Type.Q4_K
    head_type: Type = Type.Q6_K

    def tensors(self, layers: int) -> Tensors:
        yield "token_embd.weight", (self.vocabulary, self.hidden), self.embedding_type
        yield "output_norm.weight", (self.hidden,), Type.F32
        yield "output.weight", (self.vocabulary, self.hidden), self.head_type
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


def _gpt_oss(number: int, finer: Type) -> Tensors:
    """Its experts are as wide as the model."""
    hidden, experts = 2880, 32
    yield "attn_norm.weight", (hidden,), Type.F32
    yield "attn_sinks.weight", (64,), Type.F32
    yield "post_attention_norm.weight", (hidden,), Type.F32
    for name, shape, kind in (
        ("attn_q", (4096, hidden), Type.Q8_0),
        *((f"attn_{x}", (512, hidden), Type.Q8_0) for x in "kv"),
        ("attn_output", (hidden, 4096), Type.Q8_0),
        ("ffn_gate_inp", (experts, hidden), Type.F32),
        *((f"ffn_{x}_exps", (experts, hidden, hidden), Type.MXFP4) for x in ("gate", "up", "down")),
    ):
        yield f"{name}.weight", shape, kind
        yield f"{name}.bias", shape[:-1], Type.F32


def _settings(heads: int, kv_heads: int, dim: int, experts: int, width: int) -> Settings:
    return {
        "context_length": 40_960,
        "rope.freq_base": 1e6,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "feed_forward_length": 8 * width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": width,
    }


_HYBRID: Settings = {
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
_GPT_OSS: Settings = _settings(64, 8, 64, 32, 2880) | {
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": 128,
    "context_length": 131_072,
    "expert_used_count": 4,
    "feed_forward_length": 2880,
    "rope.freq_base": 150_000.0,
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.type": "yarn",
}
MODELS = {
    "gpt-oss-20b": Model(
        "gpt-oss", 24, 201_088, _GPT_OSS, _gpt_oss, 2880, "MXFP4_MOE", Type.Q8_0, Type.Q8_0
    ),
    "Qwen3-30B-A3B": Model("qwen3moe", 48, 151_936, _settings(32, 4, 128, 128, 768), _qwen3),
    "Qwen3.6-35B-A3B": Model(
        "qwen35moe", 40, 248_320, _settings(16, 2, 256, 256, 512) | _HYBRID, _qwen3_5
    ),
}
