"""Llama: grouped-query attention and a dense MLP, either of which may have biases."""

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.models.builder import LayerBuilder


def llama(builder: LayerBuilder, attention_scale: float | None = None) -> Decoder:
    def layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
        attention = builder.attention(f"{prefix}.self_attn", builder.biases, attention_scale)
        mlp = builder.only_mlp(f"{prefix}.mlp", builder.config.flag("mlp_bias"))
        return builder.layer(prefix, attention, mlp)

    return builder.decoder(layer)
