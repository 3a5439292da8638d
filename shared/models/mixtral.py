"""Mixtral: Llama with experts."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.weights import Weights
from baton.shared.ops.interface import RoutingRule


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
    rule = RoutingRule(config.integer("num_experts_per_tok"))

    def layer(prefix: str, number: int) -> Layer:
        attention, block = builder.attention(f"{prefix}.self_attn"), f"{prefix}.mlp"
        experts = builder.experts(f"{block}.experts", count, width)
        return builder.layer(
            prefix, attention, MoE(builder.router(f"{block}.gate", count, rule), experts)
        )

    return builder.decoder(layer)
