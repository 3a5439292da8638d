"""Qwen2 has biases on its queries, keys and values. Qwen3 has a norm on each query and key head
instead, and Qwen3-MoE has experts, except in the layers that its configuration leaves dense."""

from baton.shared.layers.decoder import Attention, Decoder, FeedForward, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.ops.interface import RoutingRule


def qwen2(builder: LayerBuilder) -> Decoder:
    return builder.decoder(_qwen2_layer)


def qwen3(builder: LayerBuilder) -> Decoder:
    return builder.decoder(_qwen3_layer)


def qwen3_moe(builder: LayerBuilder) -> Decoder:
    return builder.decoder(_qwen3_moe_layer)


def _qwen2_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    attention = builder.attention(
        f"{prefix}.self_attn", biases="qkv", window=builder.window(number)
    )
    return builder.layer(prefix, attention, builder.only_mlp(f"{prefix}.mlp"))


def _qwen3_attention(builder: LayerBuilder, prefix: str, window: int) -> Attention:
    return builder.attention(
        f"{prefix}.self_attn", builder.biases, norms="each head", window=window
    )


def _qwen3_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    attention = _qwen3_attention(builder, prefix, builder.window(number))
    return builder.layer(prefix, attention, builder.only_mlp(f"{prefix}.mlp"))


def _qwen3_moe_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    attention = _qwen3_attention(builder, prefix, builder.window())
    return builder.layer(prefix, attention, feed_forward(builder, f"{prefix}.mlp", number))


def feed_forward(builder: LayerBuilder, prefix: str, number: int) -> FeedForward:
    config = builder.config
    if not config.integer("num_experts", minimum=0):
        return builder.only_mlp(prefix)
    step = config.integer("decoder_sparse_step", default=1)
    if number in config.integers("mlp_only_layers") or (number + 1) % step:
        return builder.mlp(prefix, config.integer("intermediate_size"))
    return moe(builder, prefix, config.flag("norm_topk_prob"))


def moe(builder: LayerBuilder, prefix: str, normalized: bool) -> MoE:
    config, count = builder.config, builder.config.integer("num_experts")
    rule = RoutingRule(config.integer("num_experts_per_tok"), normalized)
    experts = builder.experts(f"{prefix}.experts", count, config.integer("moe_intermediate_size"))
    return MoE(builder.router(f"{prefix}.gate", count, rule), experts)
