"""Mistral: Llama without biases, and perhaps with a window. Mixtral has experts too."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.ops.interface import RoutingRule


def mistral(builder: LayerBuilder) -> Decoder:
    return builder.decoder(_dense_layer)


def mixtral(builder: LayerBuilder) -> Decoder:
    return builder.decoder(_moe_layer)


def _dense_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    """Ministral's config.json says which layers have the window."""
    window = builder.window(number if "layer_types" in builder.config else None)
    attention = builder.attention(f"{prefix}.self_attn", window=window)
    return builder.layer(prefix, attention, builder.only_mlp(f"{prefix}.mlp"))


def _moe_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    attention = builder.attention(f"{prefix}.self_attn", window=builder.window())
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
    rule = RoutingRule(config.integer("num_experts_per_tok"))
    experts = builder.experts(f"{prefix}.mlp.experts", count, width)
    router = builder.router(f"{prefix}.mlp.gate", count, rule)
    return builder.layer(prefix, attention, MoE(router, experts))
