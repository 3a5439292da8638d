"""gpt-oss. Every other layer has a short window, and every head has a sink. All matrices have
biases, and the experts' SwiGLU is clamped."""

from dataclasses import replace

from baton.shared.layers.decoder import Decoder, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.ops.interface import Activation, RoutingRule


def decoder(builder: LayerBuilder) -> Decoder:
    slope, limit = map(builder.config.positive, ("swiglu_alpha", "swiglu_limit"))
    return builder.with_activation(Activation(slope, limit=limit, offset=1)).decoder(_layer)


def _layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config, name = builder.config, f"{prefix}.self_attn"
    attention = builder.attention(name, builder.biases, window=builder.window(number))
    count, width = config.integer("num_local_experts"), config.integer("intermediate_size")
    rule = RoutingRule(config.integer("num_experts_per_tok"))
    moe = MoE(
        builder.router(f"{prefix}.mlp.router", count, rule, linear_bias=True),
        builder.experts(f"{prefix}.mlp.experts", count, width, bias=True),
    )
    return builder.layer(prefix, replace(attention, sinks=builder.sinks(name)), moe)
