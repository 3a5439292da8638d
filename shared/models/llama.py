"""Llama: grouped-query attention and a dense MLP."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.weights import Weights


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)

    def layer(prefix: str, number: int) -> Layer:
        attention = builder.attention(f"{prefix}.self_attn")
        mlp = builder.mlp(f"{prefix}.mlp", config.integer("intermediate_size"), dense_model=True)
        return builder.layer(prefix, attention, mlp)

    return builder.decoder(layer)
