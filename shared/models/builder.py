"""Builds the layers that model families have in common."""

from collections.abc import Callable

from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.decoder import Attention, Decoder, FeedForward, Layer
from baton.shared.layers.mlp import MLP
from baton.shared.layers.moe import Experts, Router
from baton.shared.layers.norm import Norm
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor, rows_of
from baton.shared.models.precision import Use
from baton.shared.models.rope import read_rope
from baton.shared.models.weights import ALIGNMENT, Weights
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.interface import CacheSpec, RoutingRule

_GATE_AND_UP = "gate_proj", "up_proj"


def check_aligned(name: str, size: int) -> int:
    """Returns `size`, after checking that it is a whole number of the kernels' vectors."""
    if size % ALIGNMENT:
        raise SetupError(f"config.json: {name} is {size}, but must be a multiple of {ALIGNMENT}.")
    return size


class LayerBuilder:
    """Builds one rank's layers from tensors with the names of tensor_names.py. A method's
    `prefix` is the layer's name, such as `model.layers.0.mlp`."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        if config.text("hidden_act", default="silu") != "swish":  # another name for it
            config.require("hidden_act", "silu")
        config.require("is_causal", True)
        config.require("attention_bias", False)
        config.require("mlp_bias", False)
        self.config = config
        self.weights = weights
        self.hidden = config.integer("hidden_size")
        self.heads = config.integer("num_attention_heads")
        self.tp_group = weights.rank_info.tp_group
        self.local_heads = self.tp_group.shard(self.heads)

    @property
    def head_dim(self) -> int:
        return self.config.integer("head_dim", default=self.hidden // self.heads)

    def norm(self, prefix: str, size: int | None = None, epsilon: float | None = None) -> Norm:
        """Builds an RMSNorm. It may have a bias, which quantisers that smooth outliers can add."""
        size, weights = size or self.hidden, self.weights
        bias = f"{prefix}.bias"
        return Norm(
            weight=weights.vector(f"{prefix}.weight", size),
            epsilon=epsilon or self.config.number("rms_norm_eps", default=1e-6),
            bias=weights.vector(bias, size) if bias in weights.checkpoint else None,
        )

    def attention(self, prefix: str, scale: float | None = None) -> GroupedAttention:
        dim = check_aligned("head_dim", self.head_dim)
        kv_heads = self.config.integer("num_key_value_heads", default=self.heads)
        if self.heads % kv_heads:
            raise SetupError(f"config.json: {self.heads} heads cannot share {kv_heads} KV heads.")
        local_kv = self.tp_group.kv_heads(kv_heads)
        shards = (self.heads, self.local_heads), (kv_heads, local_kv), (kv_heads, local_kv)
        qkv = [
            rows_of(
                self.weights.projection(f"{prefix}.{n}_proj", heads * dim, self.hidden), own, dim
            )
            for n, (heads, own) in zip("qkv", shards, strict=True)
        ]
        return GroupedAttention(
            qkv=self.weights.joined([[each] for each in qkv]),
            output=self.weights.split_linear(f"{prefix}.o_proj", self.hidden, self.heads * dim),
            heads=len(self.local_heads),
            cache=CacheSpec(len(local_kv), 2 * dim),
            scale=scale or dim**-0.5,
        )

    def mlp(self, prefix: str, width: int, dense_model: bool = False) -> MLP:
        """Builds an MLP. `dense_model` says that the model has no experts at all."""
        use = Use.BULK if dense_model else Use.OTHER
        weights, shard = self.weights, self.tp_group.shard(width)
        halves = (
            weights.projection(f"{prefix}.{name}", width, self.hidden) for name in _GATE_AND_UP
        )
        return MLP(
            weights.joined([[rows_of(half, shard)] for half in halves], True, use),
            weights.split_linear(f"{prefix}.down_proj", self.hidden, width, use),
        )

    def experts(self, prefix: str, count: int, width: int) -> Experts:
        """Builds this rank's share of a layer's routed experts."""

        def each(name: str, *shape: int) -> list[LazyTensor]:
            return [self.weights.projection(f"{prefix}.{n}.{name}", *shape) for n in range(count)]

        gates, ups = (each(name, width, self.hidden) for name in _GATE_AND_UP)
        downs = each("down_proj", self.hidden, width)
        weights, rank_info = self.weights, self.weights.rank_info
        expert_map = ExpertMap(rank_info, count, weights.device)
        kept = expert_map.local_experts
        inner, outer = map(rank_info.etp_group.shard, (width, self.hidden))
        halves = [[rows_of(each, inner) for each in half] for half in (gates, ups)]
        return Experts(
            weights.joined(halves, True, Use.BULK, kept),
            weights.matrices([rows_of(down, outer) for down in downs], False, Use.BULK, kept),
            expert_map,
        )

    def router(
        self, prefix: str, experts: int, rule: RoutingRule, bias: Tensor | None = None
    ) -> Router:
        eligible = experts // rule.groups * min(rule.kept_groups, rule.groups)
        if experts % rule.groups or rule.chosen > eligible:
            raise SetupError(
                f"config.json: {rule.chosen} of {experts} experts cannot be chosen from "
                f"{rule.kept_groups} of {rule.groups} groups."
            )
        return Router(self.weights.linear(prefix, experts, self.hidden, Use.EXACT), rule, bias)

    def layer(self, prefix: str, attention: Attention, feed_forward: FeedForward) -> Layer:
        before, after = f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"
        return Layer(self.norm(before), attention, self.norm(after), feed_forward)

    def decoder(
        self, layer: Callable[[str, int], Layer], rotary_width: int | None = None
    ) -> Decoder:
        """Builds the whole model. `layer` builds one layer from its prefix and its number."""
        vocabulary, count = map(self.config.integer, ("vocab_size", "num_hidden_layers"))
        embedding, head = self._embedding_and_head()
        tied = embedding == head
        return Decoder(
            embedding=self.weights.embedding(embedding, vocabulary, self.hidden, tied),
            rope=read_rope(self.config, rotary_width or self.head_dim),
            layers=[layer(f"model.layers.{number}", number) for number in range(count)],
            norm=self.norm("model.norm"),
            head=self.weights.split_linear(
                head, vocabulary, self.hidden, Use.TIED if tied else Use.OTHER
            ),
        )

    def _embedding_and_head(self) -> tuple[str, str]:
        """If they are tied, either one stands in for the other. A checkpoint that has both gets
        both, as in transformers, because fine-tuning may have moved them apart."""
        both = "model.embed_tokens", "lm_head"
        kinds, checkpoint = ("weight", "qweight", "weight_packed"), self.weights.checkpoint
        stored = [name for name in both if any(f"{name}.{kind}" in checkpoint for kind in kinds)]
        if self.config.flag("tie_word_embeddings") and len(stored) == 1:
            return stored[0], stored[0]
        return both
