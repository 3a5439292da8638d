"""Gemma 4. Most layers have a window. The others have larger heads, and may use their keys as
values. Experts work beside an MLP. In the small models the last layers read the cache of earlier
ones, and each layer has an embedding of its own. The MTP model is a checkpoint of its own."""

from dataclasses import replace
from functools import cache

from baton.shared.errors import SetupError
from baton.shared.layers.assistant import Assistant
from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.decoder import Decoder, Layer, Multipliers
from baton.shared.layers.moe import MoE
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.layers.sandwich import (
    EmbeddingGate,
    ExpertsBeside,
    LayerEmbeddings,
    SandwichLayer,
)
from baton.shared.models.builder import LayerBuilder, check_aligned
from baton.shared.models.config import ASSISTED_WIDTH
from baton.shared.models.precision import Use
from baton.shared.models.rope import read_rope
from baton.shared.ops.interface import GELU, CacheSpec, RoutingRule


def decoder(builder: LayerBuilder) -> Decoder:
    builder, config = builder.with_activation(GELU), builder.config
    config.require("hidden_activation", "gelu_pytorch_tanh")
    kinds = config.texts("layer_types")
    first_sharing = len(kinds) - config.integer("num_kv_shared_layers", minimum=0)
    latest: dict[str, CacheSpec] = {}  # of each kind of layer

    @cache
    def rope(kind: str, width: int) -> Rope:
        return read_rope(config.with_rope_of(kind), width)

    def layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
        builder, kind, shares = builder.of_layer(number), kinds[number], number >= first_sharing
        attention = _attention(builder, f"{prefix}.self_attn", number, shares)
        if not shares:
            latest[kind] = attention.cache
        elif kind not in latest or latest[kind].width != attention.cache.width:
            raise SetupError(f"config.json: layer {number} has no earlier layer's cache to share.")
        attention = replace(attention, cache=latest[kind], rope=rope(kind, builder.head_dim))
        return _layer(builder, prefix, number, attention, shares)

    cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else 0
    return replace(
        builder.decoder(layer, rope(kinds[0], builder.of_layer(0).head_dim)),
        multipliers=Multipliers(embedding=builder.hidden**0.5, logit_cap=cap),
        token_inputs=_layer_embeddings(builder, len(kinds)),
    )


def assistant(builder: LayerBuilder, main: Decoder, main_kinds: list[str]) -> Assistant:
    """Builds the assistant. Each layer reads the cache of the main model's last layer of its kind.
    The head scores all tokens, so the centroids that some checkpoints have for preselecting tokens
    go unused."""
    builder, config, weights = builder.with_activation(GELU), builder.config, builder.weights
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("enable_moe_block", False)
    config.require("hidden_size_per_layer_input", 0)
    for key, size in ((ASSISTED_WIDTH, main.head.inputs), ("vocab_size", main.vocabulary)):
        if (own := config.integer(key)) != size:
            raise SetupError(f"config.json: {key} is {own}, but the main model's is {size}.")
    last = {kind: each.attention for kind, each in zip(main_kinds, main.layers, strict=True)}

    @cache
    def rope(kind: str, width: int) -> Rope:
        """A query stands for the token after the last cached one."""
        return replace(read_rope(config.with_rope_of(kind), width), offset=1)

    def layer(number: int, kind: str) -> Layer:
        own, prefix = builder.of_layer(number), f"model.layers.{number}"
        attention, read = _attention(own, f"{prefix}.self_attn", number, True), last.get(kind)
        shape = attention.cache.heads, attention.cache.width
        if not isinstance(read, GroupedAttention) or (read.cache.heads, read.cache.width) != shape:
            raise SetupError(f"config.json: layer {number} does not fit the main model's cache.")
        attention = replace(attention, cache=read.cache, rope=rope(kind, own.head_dim))
        return _layer(own, prefix, number, attention, True)

    kinds, width = config.texts("layer_types"), main.head.inputs
    return Assistant(
        narrowing=weights.split_linear("pre_projection", builder.hidden, 2 * width),
        rope=rope(kinds[0], builder.of_layer(0).head_dim),
        layers=[layer(number, kind) for number, kind in enumerate(kinds)],
        norm=builder.norm("model.norm"),
        widening=weights.split_linear("post_projection", width, builder.hidden),
        head=builder.head(),
    )


def _attention(builder: LayerBuilder, prefix: str, number: int, shares: bool) -> GroupedAttention:
    is_full = builder.config.texts("layer_types")[number] == "full_attention"
    own = "qk" if is_full and builder.config.flag("attention_k_eq_v") else "qkv"
    attention = builder.attention(
        prefix,
        builder.biases,
        scale=1,
        norms="each head",
        window=builder.window(number),
        projections="q" if shares else own,
    )
    of_values = [] if shares else [builder.plain_norm(builder.head_dim)]
    return replace(attention, head_norms=[*attention.head_norms, *of_values])


def _layer(
    builder: LayerBuilder, prefix: str, number: int, attention: GroupedAttention, shares: bool
) -> Layer:
    config, has_experts = builder.config, builder.config.flag("enable_moe_block")
    width = config.integer("intermediate_size") * (
        1 + (shares and config.flag("use_double_wide_mlp"))
    )
    return SandwichLayer(
        attention_norm=builder.norm(f"{prefix}.input_layernorm"),
        attention=attention,
        attention_output_norm=builder.norm(f"{prefix}.post_attention_layernorm"),
        feed_forward_norm=builder.norm(f"{prefix}.pre_feedforward_layernorm"),
        feed_forward=builder.mlp(f"{prefix}.mlp", width, Use.OTHER if has_experts else Use.BULK),
        experts=_experts(builder, prefix) if has_experts else None,
        output_norm=builder.norm(f"{prefix}.post_feedforward_layernorm"),
        embedding_gate=_embedding_gate(builder, prefix, number),
        factor=builder.weights.vector(f"{prefix}.layer_scalar", 1),
    )


def _experts(builder: LayerBuilder, prefix: str) -> ExpertsBeside:
    config, weights, count = builder.config, builder.weights, builder.config.integer("num_experts")
    rule = RoutingRule(config.integer("top_k_experts"))
    router = replace(
        builder.router(f"{prefix}.router.proj", count, rule),
        norm=Norm(weights.vector(f"{prefix}.router.scale", builder.hidden), builder.epsilon),
        scale=builder.hidden**-0.5,
        gains=weights.vector(f"{prefix}.router.per_expert_scale", count),
    )
    experts = builder.experts(f"{prefix}.experts", count, config.integer("moe_intermediate_size"))
    return ExpertsBeside(
        MoE(router, experts, norm=builder.norm(f"{prefix}.pre_feedforward_layernorm_2")),
        *(builder.norm(f"{prefix}.post_feedforward_layernorm_{n}") for n in (1, 2)),
    )


def _embedding_width(builder: LayerBuilder) -> int:
    key = "hidden_size_per_layer_input"
    is_read = builder.config.text("model_type") == "gemma4_text"
    return check_aligned(key, builder.config.integer(key, default=0, minimum=0)) if is_read else 0


def _layer_embeddings(builder: LayerBuilder, layers: int) -> LayerEmbeddings | None:
    if not (width := _embedding_width(builder)):
        return None
    config, weights, total = builder.config, builder.weights, layers * width
    tokens = config.integer("vocab_size_per_layer_input", minimum=config.integer("vocab_size"))
    return LayerEmbeddings(
        table=weights.embedding("model.embed_tokens_per_layer", tokens, total),
        projection=weights.split_linear("model.per_layer_model_projection", total, builder.hidden),
        norm=builder.norm("model.per_layer_projection_norm", width),
        width=width,
        mean=weights.ones(1) * 0.5**0.5,
    )


def _embedding_gate(builder: LayerBuilder, prefix: str, number: int) -> EmbeddingGate | None:
    if not (width := _embedding_width(builder)):
        return None
    return EmbeddingGate(
        columns=range(number * width, (number + 1) * width),
        gate=builder.weights.linear(f"{prefix}.per_layer_input_gate", width, builder.hidden),
        projection=builder.weights.linear(f"{prefix}.per_layer_projection", builder.hidden, width),
        norm=builder.norm(f"{prefix}.post_per_layer_input_norm"),
    )
