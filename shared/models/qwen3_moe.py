"""Qwen3-MoE: a norm on each query and key head, and dense layers where the configuration says."""

from dataclasses import replace

from baton.shared.layers.decoder import Decoder, FeedForward, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.weights import Weights
from baton.shared.ops.interface import RoutingRule


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)
    count = config.integer("num_experts", minimum=0)
    rule = RoutingRule(config.integer("num_experts_per_tok"), config.flag("norm_topk_prob"))

    def feed_forward(prefix: str, number: int) -> FeedForward:
        step = config.integer("decoder_sparse_step", default=1)
        if not count or number in config.integers("mlp_only_layers") or (number + 1) % step:
            return builder.mlp(prefix, config.integer("intermediate_size"), dense_model=not count)
        experts = builder.experts(
            f"{prefix}.experts", count, config.integer("moe_intermediate_size")
        )
        return MoE(builder.router(f"{prefix}.gate", count, rule), experts)

    def layer(prefix: str, number: int) -> Layer:
        q_norm, k_norm = (
            builder.norm(f"{prefix}.self_attn.{x}_norm", builder.head_dim) for x in "qk"
        )
        attention = replace(builder.attention(f"{prefix}.self_attn"), head_norms=(q_norm, k_norm))
        return builder.layer(prefix, attention, feed_forward(f"{prefix}.mlp", number))

    return builder.decoder(layer)
