"""Llama: grouped-query attention and a dense MLP."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.weights import Weights


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)

    def layer(prefix: str, number: int) -> Layer:
        attention = builder.attention(f"{prefix}.self_attn")
        return builder.layer(
            prefix, attention, builder.mlp(f"{prefix}.mlp", config.integer("intermediate_size"))
        )

    return builder.decoder(layer)
