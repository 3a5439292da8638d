"""Qwen3-MoE: a norm on each query and key head, and dense layers where the configuration says."""

from dataclasses import replace

from baton.shared.layers.decoder import Decoder, FeedForward, Layer
from baton.shared.models.config import ModelConfig
from baton.shared.models.parts import Parts
from baton.shared.models.weights import Weights
from baton.shared.moe.layer import MoE
from baton.shared.ops.interface import RoutingRule


def build(config: ModelConfig, weights: Weights) -> Decoder:
    config.require("use_sliding_window", False)
    parts = Parts(config, weights)
    count = config.integer("num_experts", "num_local_experts")
    rule = RoutingRule(config.integer("num_experts_per_tok"), config.flag("norm_topk_prob"))

    def feed_forward(at: str, number: int) -> FeedForward:
        step = config.integer("decoder_sparse_step", default=1)
        if number in config.integers("mlp_only_layers") or (number + 1) % step:
            return parts.mlp(at, config.integer("intermediate_size"))
        experts = parts.experts(f"{at}.experts", count, config.integer("moe_intermediate_size"))
        return MoE(parts.router(f"{at}.gate", count, rule), experts)

    def layer(at: str, number: int) -> Layer:
        q_norm, k_norm = (parts.norm(f"{at}.self_attn.{x}_norm", parts.head_dim) for x in "qk")
        attention = replace(parts.attention(f"{at}.self_attn"), head_norms=(q_norm, k_norm))
        return parts.layer(at, attention, feed_forward(f"{at}.mlp", number))

    return parts.decoder(layer)
