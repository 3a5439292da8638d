"""Builds DeepSeek-V4's attention, with its compressors and its indexer."""

from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.layers.compressed import CompressedAttention, Compressor, GroupSelector
from baton.shared.layers.rope import Rope
from baton.shared.models.builder import LayerBuilder, check_aligned
from baton.shared.models.lazy_tensor import per_head, rows_of
from baton.shared.models.precision import Use
from baton.shared.models.rope import read_partial_rope
from baton.shared.ops.interface import CacheSpec

WINDOWED, SPARSE = "sliding_attention", "compressed_sparse_attention"


class CompressedBuilder:
    """Builds one model's attention layers. They share their `Rope` objects, so that a forward pass
    computes each one's angles once."""

    def __init__(self, builder: LayerBuilder) -> None:
        config = builder.config
        config.require("num_key_value_heads", 1)
        self._builder, self._config, self._weights = builder, config, builder.weights
        self._width = check_aligned("head_dim", builder.head_dim)
        self._query_rank = config.integer("q_lora_rank")
        self.rope, far = (
            read_partial_rope(config.with_rope_of(kind), self._width)
            for kind in ("main", "compress")
        )
        self._ropes = [(each, Rope(-each.frequencies, each.scale)) for each in (self.rope, far)]
        rates = config.section("compress_rates")
        self._group_ropes = {kind: replace(far, offset=1 - rates.integer(kind)) for kind in rates}

    def attention(self, prefix: str, kind: str) -> CompressedAttention:
        builder, weights, width, rank = self._builder, self._weights, self._width, self._query_rank
        groups = self._config.integer("o_groups")
        group_rank = check_aligned("o_lora_rank", self._config.integer("o_lora_rank"))
        if builder.heads % groups:
            raise SetupError(f"config.json: {builder.heads} heads cannot form {groups} o_groups.")
        total, own_groups = builder.heads * width, builder.tp_group.shard(groups)
        query_up = weights.projection(f"{prefix}.q_b_proj", total, rank)
        down = weights.projection(f"{prefix}.o_a_proj", groups * group_rank, total // groups)
        compresses, at = kind != WINDOWED, f"{prefix}.compressor"
        rope, rope_back = self._ropes[compresses]
        return CompressedAttention(
            query_down=weights.linear(f"{prefix}.q_a_proj", rank, builder.hidden),
            query_norm=builder.norm(f"{prefix}.q_a_norm", rank),
            query_up=weights.matrices([rows_of(query_up, builder.local_heads, width)]),
            head_norm=builder.plain_norm(width),
            key=weights.linear(f"{prefix}.kv_proj", width, builder.hidden),
            key_norm=builder.norm(f"{prefix}.kv_norm", width),
            sinks=builder.sinks(prefix),
            output_down=weights.matrices(
                per_head(down, groups, range(group_rank)), kept=own_groups
            ),
            output=weights.split_linear(f"{prefix}.o_b_proj", builder.hidden, groups * group_rank),
            heads=len(builder.local_heads),
            groups=len(own_groups),
            cache=CacheSpec(1, width, True, window=self._config.integer("sliding_window")),
            rope=rope,
            rope_back=rope_back,
            compressor=self._compressor(at, kind, "head_dim") if compresses else None,
            selector=self._selector(f"{at}.indexer") if kind == SPARSE else None,
        )

    def _compressor(self, prefix: str, kind: str, width_key: str) -> Compressor:
        """Builds a compressor. In a sparse layer, a token also counts towards the next group."""
        weights, hidden = self._weights, self._builder.hidden
        rate, shares = self._config.section("compress_rates").integer(kind), 1 + (kind == SPARSE)
        width = check_aligned(width_key, self._config.integer(width_key))
        values = shares * check_aligned(width_key, width, rate)
        parts = (weights.projection(f"{prefix}.{x}_proj", values, hidden) for x in ("kv", "gate"))
        return Compressor(
            projections=weights.joined([[each] for each in parts]),
            biases=weights.floats(
                weights.checkpoint.tensor(f"{prefix}.position_bias", rate, values)
            ),
            norm=self._builder.norm(f"{prefix}.kv_norm", width),
            rope=self._group_ropes[kind],
            pending=CacheSpec(1, 2 * values, True, window=shares * rate, holds_keys=False),
            cache=CacheSpec(1, width // rate, True, rate=rate),
        )

    def _selector(self, prefix: str) -> GroupSelector:
        weights, hidden = self._weights, self._builder.hidden
        compressor = self._compressor(prefix, SPARSE, "index_head_dim")
        if compressor.width < 2 * len(compressor.rope.frequencies):
            raise SetupError("config.json: index_head_dim must be at least qk_rope_head_dim.")
        heads = self._config.integer("index_n_heads")
        return GroupSelector(
            compressor=compressor,
            queries=weights.linear(
                f"{prefix}.q_b_proj", heads * compressor.width, self._query_rank
            ),
            head_weights=weights.linear(f"{prefix}.scorer.weights_proj", heads, hidden, Use.EXACT),
            picks=self._config.integer("index_topk"),
        )
