"""DeepSeek V2, V3, R1 and V3.2: latent attention, grouped routing and shared experts."""

from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder, FeedForward, Layer, MtpLayer
from baton.shared.layers.latent import KeySelector, LatentAttention
from baton.shared.layers.moe import MoE
from baton.shared.models.builder import LayerBuilder, check_aligned
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor, per_head, rows_of
from baton.shared.models.precision import Use
from baton.shared.models.rope import softmax_gain
from baton.shared.models.weights import Weights
from baton.shared.ops.interface import CacheSpec, RoutingRule

# For each topk_method, how many of its best experts a group is ranked by. 0 means no groups.
_GROUP_RANKING = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}
_LATENT_EPSILON = 1e-6


def build(config: ModelConfig, weights: Weights) -> Decoder:
    builder = LayerBuilder(config, weights)
    decoder = builder.decoder(
        lambda prefix, n: _layer(builder, prefix, n), config.integer("qk_rope_head_dim")
    )
    return replace(decoder, block_size=64) if _is_sparse(config) else decoder


def build_mtp(config: ModelConfig, weights: Weights) -> MtpLayer:
    """Builds the MTP layer, which checkpoints store as one more layer after the last."""
    builder, number = LayerBuilder(config, weights), config.integer("num_hidden_layers")
    prefix = f"model.layers.{number}"
    return MtpLayer(
        token_norm=builder.norm(f"{prefix}.enorm"),
        hidden_norm=builder.norm(f"{prefix}.hnorm"),
        merge=weights.split_linear(f"{prefix}.eh_proj", builder.hidden, 2 * builder.hidden),
        layer=_layer(builder, prefix, number),
        norm=builder.norm(f"{prefix}.shared_head.norm"),
    )


def _is_sparse(config: ModelConfig) -> bool:
    return config.text("model_type") == "deepseek_v32"


def _is_dense(config: ModelConfig, number: int) -> bool:
    """V3.2 lists the kind of each layer but the MTP layer."""
    leading = config.integer("first_k_dense_replace", default=0, minimum=0)
    if _is_sparse(config) and number < len(kinds := config.texts("mlp_layer_types")):
        return kinds[number] != "sparse"
    return number < leading


def _is_interleaved(config: ModelConfig) -> bool:
    if config.text("model_type") == "deepseek_v3":
        return config.flag("rope_interleave")
    config.pass_over("rope_interleave", True)
    return True


def _layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
    config = builder.config
    config.require("moe_layer_freq", 1)
    if _is_dense(config, number):
        feed_forward: FeedForward = builder.mlp(
            f"{prefix}.mlp", config.integer("intermediate_size")
        )
    else:
        feed_forward = _moe(builder, f"{prefix}.mlp")
    return builder.layer(prefix, attention(builder, f"{prefix}.self_attn"), feed_forward)


def attention(builder: LayerBuilder, prefix: str) -> LatentAttention:
    config, weights, heads = builder.config, builder.weights, builder.heads
    names = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    rank, nope, rotary, value = (check_aligned(name, config.integer(name)) for name in names)
    query_rank = config.integer("q_lora_rank", default=0, minimum=0)
    query_down, query_up = None, (f"{prefix}.q_proj", heads * (nope + rotary), builder.hidden)
    if query_rank:
        down = weights.linear(f"{prefix}.q_a_proj", query_rank, builder.hidden)
        query_down = down, builder.norm(f"{prefix}.q_a_layernorm", query_rank, _LATENT_EPSILON)
        query_up = f"{prefix}.q_b_proj", heads * (nope + rotary), query_rank
    absorb, values_up = _per_head_matrices(builder, prefix, rank, nope, value)
    own = builder.local_heads
    return LatentAttention(
        query_down=query_down,
        query_up=weights.matrices([rows_of(weights.projection(*query_up), own, nope + rotary)]),
        key_down=weights.linear(f"{prefix}.kv_a_proj_with_mqa", rank + rotary, builder.hidden),
        key_norm=builder.norm(f"{prefix}.kv_a_layernorm", rank, _LATENT_EPSILON),
        absorb=weights.matrices(absorb, kept=own),
        values_up=weights.matrices(values_up, kept=own),
        output=weights.split_linear(f"{prefix}.o_proj", builder.hidden, heads * value),
        heads=len(own),
        cache=CacheSpec(1, rank + rotary, shared_by_heads=True),
        scale=softmax_gain(config) * (nope + rotary) ** -0.5,
        interleaved=_is_interleaved(config),
        selector=_selector(builder, f"{prefix}.indexer") if _is_sparse(config) else None,
    )


def _per_head_matrices(
    builder: LayerBuilder, prefix: str, rank: int, nope: int, value: int
) -> tuple[list[LazyTensor], list[LazyTensor]]:
    """Returns each head's matrix from a query to the latent, and from the latent to its values.
    Newer GGUF files store them in this form, and other checkpoints as parts of one matrix."""
    weights, heads = builder.weights, builder.heads
    if f"{prefix}.k_b_proj.0.weight" in weights.checkpoint:
        return (
            [weights.projection(f"{prefix}.k_b_proj.{n}", rank, nope) for n in range(heads)],
            [weights.projection(f"{prefix}.v_b_proj.{n}", value, rank) for n in range(heads)],
        )
    up = weights.projection(f"{prefix}.kv_b_proj", heads * (nope + value), rank)
    keys = per_head(up, heads, range(nope), transposed=True)
    return keys, per_head(up, heads, range(nope, nope + value))


def _selector(builder: LayerBuilder, prefix: str) -> KeySelector:
    config, weights = builder.config, builder.weights
    heads = config.integer("index_n_heads")
    width = check_aligned("index_head_dim", config.integer("index_head_dim"))
    if width < config.integer("qk_rope_head_dim"):
        raise SetupError("config.json: index_head_dim must be at least qk_rope_head_dim.")
    # This checks that the bias exists, because `norm` treats it as optional.
    weights.checkpoint.tensor(f"{prefix}.k_norm.bias", width)
    return KeySelector(
        queries=weights.linear(f"{prefix}.wq_b", heads * width, config.integer("q_lora_rank")),
        key=weights.linear(f"{prefix}.wk", width, builder.hidden),
        key_norm=replace(builder.norm(f"{prefix}.k_norm", width, _LATENT_EPSILON), centered=True),
        head_weights=weights.linear(f"{prefix}.weights_proj", heads, builder.hidden, Use.EXACT),
        cache=CacheSpec(1, width, shared_by_heads=True),
        picks=config.integer("index_topk"),
    )


def _moe(builder: LayerBuilder, prefix: str) -> MoE:
    config = builder.config
    count, width = config.integer("n_routed_experts"), config.integer("moe_intermediate_size")
    # From V3 on there is one method. msModelSlim's older exports of V3 call themselves V2.
    v2 = config.text("model_type") == "deepseek_v2"
    method = config.text("topk_method", default="greedy") if v2 else "noaux_tc"
    if method not in _GROUP_RANKING:
        raise SetupError(f"config.json: topk_method = {method!r} is not supported.")
    sigmoid = method == "noaux_tc"
    config.require("scoring_func", "sigmoid" if sigmoid else "softmax")
    config.pass_over("topk_method", method)
    if not sigmoid:
        config.pass_over("norm_topk_prob", False)
    rule = RoutingRule(
        chosen=config.integer("num_experts_per_tok"),
        normalized=sigmoid and config.flag("norm_topk_prob"),
        sigmoid=sigmoid,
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
