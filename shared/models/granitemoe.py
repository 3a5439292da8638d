"""GraniteMoE: Llama with experts stacked in one tensor, and four multipliers."""

from dataclasses import replace

from baton.shared.layers.decoder import Decoder, Layer, Multipliers
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import rows_of
from baton.shared.models.weights import Weights
from baton.shared.ops.interface import RoutingRule


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")

    def moe(prefix: str) -> MoE:
        stack = weights.checkpoint.stack
        gate_up = stack(f"{prefix}.input_linear.weight", count, 2 * width, builder.hidden)
        down = stack(f"{prefix}.output_linear.weight", count, builder.hidden, width)
        router = builder.router(
            f"{prefix}.router.layer", count, RoutingRule(config.integer("num_experts_per_tok"))
        )
        gates, ups = ([rows_of(both, range(i, i + 1), width) for both in gate_up] for i in (0, 1))
        return MoE(router, builder.experts_of(gates, ups, down))

    def layer(prefix: str, number: int) -> Layer:
        scale = config.number("attention_multiplier", default=1)  # in place of 1 / sqrt(head_dim)
        attention = builder.attention(f"{prefix}.self_attn", scale)
        return builder.layer(prefix, attention, moe(f"{prefix}.block_sparse_moe"))

    multipliers = Multipliers(
        embedding=config.number("embedding_multiplier", default=1),
        residual=config.number("residual_multiplier", default=1),
        logits=1 / config.number("logits_scaling", default=1),
    )
    return replace(builder.decoder(layer), multipliers=multipliers)
