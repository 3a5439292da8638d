"""Granite: Llama with four multipliers. GraniteMoE has experts in place of the MLP."""

from dataclasses import replace

from baton.shared.layers.decoder import Decoder, Layer, Multipliers
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.families.llama import llama
from baton.shared.ops.interface import RoutingRule


def granite(builder: LayerBuilder) -> Decoder:
    return _multiplied(llama(builder, _attention_scale(builder.config)), builder.config)


def granitemoe(builder: LayerBuilder) -> Decoder:
    return _multiplied(builder.decoder(_moe_layer), builder.config)


def _moe_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
    rule = RoutingRule(config.integer("num_experts_per_tok"))
    attention = builder.attention(f"{prefix}.self_attn", builder.biases, _attention_scale(config))
    router = builder.router(f"{prefix}.mlp.router", count, rule)
    experts = builder.experts(f"{prefix}.mlp.experts", count, width)
    return builder.layer(prefix, attention, MoE(router, experts))


def _attention_scale(config: ModelConfig) -> float:
    """Returns what stands in place of 1 / sqrt(head_dim)."""
    return config.positive("attention_multiplier", default=1)


def _multiplied(decoder: Decoder, config: ModelConfig) -> Decoder:
    multipliers = Multipliers(
        embedding=config.number("embedding_multiplier", default=1),
        residual=config.number("residual_multiplier", default=1),
        logits=1 / config.positive("logits_scaling", default=1),
    )
    return replace(decoder, multipliers=multipliers)
