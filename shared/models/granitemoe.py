"""GraniteMoE: Llama with experts and four multipliers."""

from dataclasses import replace

from baton.shared.layers.decoder import Decoder, Layer, Multipliers
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.weights import Weights
from baton.shared.ops.interface import RoutingRule


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
    rule = RoutingRule(config.integer("num_experts_per_tok"))
    scale = config.positive("attention_multiplier", default=1)  # in place of 1 / sqrt(head_dim)

    def layer(prefix: str, number: int) -> Layer:
        attention = builder.attention(f"{prefix}.self_attn", scale)
        router = builder.router(f"{prefix}.mlp.router", count, rule)
        experts = builder.experts(f"{prefix}.mlp.experts", count, width)
        return builder.layer(prefix, attention, MoE(router, experts))

    multipliers = Multipliers(
        embedding=config.number("embedding_multiplier", default=1),
        residual=config.number("residual_multiplier", default=1),
        logits=1 / config.positive("logits_scaling", default=1),
    )
    return replace(builder.decoder(layer), multipliers=multipliers)
