"""Builds multi-head latent attention (MLA), and the indexer that makes it sparse."""

from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder
from baton.shared.layers.latent import KeySelector, LatentAttention
from baton.shared.models.builder import BuildLayer, LayerBuilder, check_aligned
from baton.shared.models.lazy_tensor import LazyTensor, per_head, rows_of
from baton.shared.models.precision import Use
from baton.shared.models.rope import read_rope, softmax_gain
from baton.shared.ops.interface import CacheSpec

_LATENT_EPSILON = 1e-6


def latent_decoder(builder: LayerBuilder, layer: BuildLayer) -> Decoder:
    """Builds a model whose heads have dimensions of their own for RoPE."""
    config = builder.config
    return builder.decoder(layer, read_rope(config, config.integer("qk_rope_head_dim")))


def latent_attention(
    builder: LayerBuilder, prefix: str, interleaved: bool = True
) -> LatentAttention:
    config, weights, heads = builder.config, builder.weights, builder.heads
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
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
        cache=CacheSpec(1, rank + rotary, shared_by_heads=True, tail=rotary),
        scale=softmax_gain(config) * (nope + rotary) ** -0.5,
        interleaved=interleaved,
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


def key_selector(builder: LayerBuilder, prefix: str, interleaved: bool) -> KeySelector:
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
        interleaved=interleaved,
    )
