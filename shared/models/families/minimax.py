"""MiniMax-M2: one norm across all query heads and one across all key heads, RoPE on a part of each
head, and experts that are chosen by a sigmoid and a bias."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.rope import read_partial_rope
from baton.shared.ops.interface import RoutingRule, Scoring


def minimax_m2(builder: LayerBuilder) -> Decoder:
    return builder.decoder(_layer, read_partial_rope(builder.config, builder.head_dim))


def _layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config, attention = builder.config, builder.attention(f"{prefix}.self_attn", norms="all heads")
    config.require("scoring_func", "sigmoid")
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
    rule = RoutingRule(config.integer("num_experts_per_tok"), scoring=Scoring.SIGMOID)
    bias = builder.weights.vector(f"{prefix}.mlp.gate.e_score_correction_bias", count)
    router = builder.router(f"{prefix}.mlp.gate", count, rule, bias)
    experts = builder.experts(f"{prefix}.mlp.experts", count, width)
    return builder.layer(prefix, attention, MoE(router, experts))
