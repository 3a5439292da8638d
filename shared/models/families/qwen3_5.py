"""Qwen3-Next, and Qwen 3.5 and later. Three layers in four are gated delta nets. The others have
Qwen3's attention, with RoPE on a part of each head and a gate on its output. A shared expert has a
gate too, and a norm's weights are stored less 1."""

from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Attention, Decoder, FeedForward, Layer, MtpLayer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.delta_net_builder import DeltaNetBuilder
from baton.shared.models.families import qwen
from baton.shared.models.precision import Use
from baton.shared.models.rope import read_partial_rope

_FULL, _RECURRENT = "full_attention", "linear_attention"


def decoder(builder: LayerBuilder) -> Decoder:
    builder, config = builder.with_norm_offset(), builder.config
    kinds = config.texts("layer_types")
    if _FULL not in kinds or set(kinds) - {_FULL, _RECURRENT}:
        raise SetupError(f"config.json: layer_types must be {_RECURRENT} and some {_FULL}.")
    delta_nets = DeltaNetBuilder(builder, kinds.count(_RECURRENT))

    def layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
        if kinds[number] == _RECURRENT:
            return _layer(builder, prefix, number, delta_nets.build(f"{prefix}.linear_attn"))
        return _attention_layer(builder, prefix, number)

    return builder.decoder(layer, read_partial_rope(config, builder.head_dim))


def mtp(builder: LayerBuilder) -> MtpLayer | None:
    builder, weights = builder.with_norm_offset(), builder.weights
    if "mtp.norm.weight" not in weights.checkpoint:
        return None
    return MtpLayer(
        token_norm=builder.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=builder.norm("mtp.pre_fc_norm_hidden"),
        merge=weights.split_linear("mtp.fc", builder.hidden, 2 * builder.hidden),
        layer=_attention_layer(builder, "mtp.layers.0", 0),
        norm=builder.norm("mtp.norm"),
    )


def _attention_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    name = f"{prefix}.self_attn"
    attention = builder.attention(name, builder.biases, norms="each head", gated=True)
    return _layer(builder, prefix, number, attention)


def _layer(builder: LayerBuilder, prefix: str, number: int, attention: Attention) -> Layer:
    return builder.layer(prefix, attention, _feed_forward(builder, f"{prefix}.mlp", number))


def _feed_forward(builder: LayerBuilder, prefix: str, number: int) -> FeedForward:
    config = builder.config
    if config.text("model_type") == "qwen3_5_text":
        return builder.only_mlp(prefix)
    if config.text("model_type") == "qwen3_next":
        block = qwen.feed_forward(builder, prefix, number)
    else:
        block = qwen.moe(builder, prefix, normalized=True)
    if not isinstance(block, MoE):
        return block
    width = config.integer("shared_expert_intermediate_size")
    shared = builder.mlp(f"{prefix}.shared_expert", width)
    gate = builder.weights.linear(f"{prefix}.shared_expert_gate", 1, builder.hidden, Use.EXACT)
    return replace(block, shared=replace(shared, output_gate=gate))
