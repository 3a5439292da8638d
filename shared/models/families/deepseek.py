"""DeepSeek V2, V3, R1 and V3.2: latent attention, grouped routing and shared experts. Kimi K2 has
V3's layers."""

from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder, FeedForward, Layer
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.config import ModelConfig
from baton.shared.models.latent_builder import key_selector, latent_attention, latent_decoder
from baton.shared.ops.interface import RoutingRule, Scoring

SPARSE_BLOCK_SIZE = 64
# For each topk_method, how many of its best experts a group is ranked by. 0 means no groups.
_GROUP_RANKING = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}
_V3_METHOD = "noaux_tc"


def v2(builder: LayerBuilder) -> Decoder:
    return latent_decoder(builder, v2_layer)


def v3(builder: LayerBuilder) -> Decoder:
    return latent_decoder(builder, v3_layer)


def v32(builder: LayerBuilder) -> Decoder:
    return replace(latent_decoder(builder, v32_layer), block_size=SPARSE_BLOCK_SIZE)


def v2_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    config.pass_over("rope_interleave", True)
    is_v2 = config.text("model_type") == "deepseek_v2"  # and not an export of V3 that says so
    method = config.text("topk_method", default="greedy") if is_v2 else _V3_METHOD
    block = feed_forward(builder, f"{prefix}.mlp", is_leading(config, number), method)
    return builder.layer(prefix, latent_attention(builder, f"{prefix}.self_attn"), block)


def v3_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    block = feed_forward(builder, f"{prefix}.mlp", is_leading(config, number))
    attention = latent_attention(builder, f"{prefix}.self_attn", config.flag("rope_interleave"))
    return builder.layer(prefix, attention, block)


def v32_layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    builder.config.pass_over("rope_interleave", True)
    block = feed_forward(builder, f"{prefix}.mlp", is_listed_dense(builder.config, number))
    attention = latent_attention(builder, f"{prefix}.self_attn")
    selector = key_selector(builder, f"{prefix}.self_attn.indexer", interleaved=False)
    return builder.layer(prefix, replace(attention, selector=selector), block)


def is_leading(config: ModelConfig, number: int) -> bool:
    """Whether a layer is one of the first few, which have no experts."""
    return number < config.integer("first_k_dense_replace", default=0, minimum=0)


def is_listed_dense(config: ModelConfig, number: int) -> bool:
    """Newer configurations list the kind of each layer but the MTP layer."""
    leading, kinds = is_leading(config, number), config.texts("mlp_layer_types")
    return kinds[number] != "sparse" if number < len(kinds) else leading


def feed_forward(
    builder: LayerBuilder, prefix: str, dense: bool, method: str = _V3_METHOD
) -> FeedForward:
    """`method` is how experts are chosen."""
    builder.config.require("moe_layer_freq", 1)
    if dense:
        return builder.mlp(prefix, builder.config.integer("intermediate_size"))
    return _moe(builder, prefix, method)


def _moe(builder: LayerBuilder, prefix: str, method: str) -> MoE:
    config = builder.config
    count, width = config.integer("n_routed_experts"), config.integer("moe_intermediate_size")
    if method not in _GROUP_RANKING:
        raise SetupError(f"config.json: topk_method = {method!r} is not supported.")
    sigmoid = method == _V3_METHOD
    config.require("scoring_func", "sigmoid" if sigmoid else "softmax")
    config.pass_over("topk_method", method)
    if not sigmoid:
        config.pass_over("norm_topk_prob", False)
    rule = RoutingRule(
        chosen=config.integer("num_experts_per_tok"),
        normalized=sigmoid and config.flag("norm_topk_prob"),
        scoring=Scoring.SIGMOID if sigmoid else Scoring.SOFTMAX,
        scale=config.number("routed_scaling_factor", default=1),
    )
    if ranked_by := _GROUP_RANKING[method]:
        groups, kept = config.integer("n_group"), config.integer("topk_group")
        rule = rule._replace(groups=groups, kept_groups=kept, group_ranked_by=ranked_by)
    bias = (
        builder.weights.vector(f"{prefix}.gate.e_score_correction_bias", count) if sigmoid else None
    )
    shared = config.integer("n_shared_experts", default=0, minimum=0)
    return MoE(
        router=builder.router(f"{prefix}.gate", count, rule, bias),
        experts=builder.experts(f"{prefix}.experts", count, width),
        shared=builder.mlp(f"{prefix}.shared_experts", shared * width) if shared else None,
    )
