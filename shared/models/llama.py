"""Llama: grouped-query attention and a dense MLP."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.models.config import ModelConfig
from baton.shared.models.parts import Parts
from baton.shared.models.weights import Weights


def build(config: ModelConfig, weights: Weights) -> Decoder:
    parts = Parts(config, weights)

    def layer(at: str, number: int) -> Layer:
        attention = parts.attention(f"{at}.self_attn")
        return parts.layer(
            at, attention, parts.mlp(f"{at}.mlp", config.integer("intermediate_size"))
        )

    return parts.decoder(layer)
