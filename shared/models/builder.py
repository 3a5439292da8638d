"""Builds the layers that model families have in common."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.layers.attention import GroupedAttention, NormAcrossHeads
from baton.shared.layers.decoder import Attention, Decoder, FeedForward, Layer, MtpLayer
from baton.shared.layers.linear import SplitLinear
from baton.shared.layers.mlp import MLP
from baton.shared.layers.moe import Experts, Router
from baton.shared.layers.norm import Norm
from baton.shared.layers.rope import Rope
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor, rows_of
from baton.shared.models.precision import Use
from baton.shared.models.rope import context_length, read_rope
from baton.shared.models.weights import ALIGNMENT, Weights
from baton.shared.moe.expert_map import ExpertMap
from baton.shared.ops.interface import SILU, Activation, CacheSpec, RoutingRule

_GATE_AND_UP = "gate_proj", "up_proj"
# Builds a layer from its prefix and its number.
BuildLayer = Callable[["LayerBuilder", str, int], Layer]


def check_aligned(name: str, size: int, unit: int = ALIGNMENT) -> int:
    """Returns `size`, after checking that it is a whole number of the kernels' vectors."""
    if size % unit:
        raise SetupError(f"config.json: {name} is {size}, but must be a multiple of {unit}.")
    return size


def mtp_layers(config: ModelConfig) -> int:
    return config.integer("num_nextn_predict_layers", "num_mtp_layers", default=0, minimum=0)


class LayerBuilder:
    """Builds one rank's layers from tensors with the names of tensor_names.py. A method's
    `prefix` is the layer's name, such as `model.layers.0.mlp`."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        if config.text("hidden_act", default="silu") != "swish":  # another name for it
            config.require("hidden_act", "silu")
        config.require("is_causal", True)
        self.config = config
        self.weights = weights
        self.hidden = config.integer("hidden_size")
        self.heads = config.integer("num_attention_heads")
        self.tp_group = weights.rank_info.tp_group
        self.local_heads = self.tp_group.shard(self.heads)
        self.epsilon = config.number("rms_norm_eps", default=1e-6)
        self._norm_offset = False
        self._activation = SILU

    def with_activation(self, activation: Activation) -> "LayerBuilder":
        """Returns a builder for a family whose MLPs and experts do not use SiLU."""
        builder = copy.copy(self)
        builder._activation = activation
        return builder

    def of_layer(self, number: int) -> "LayerBuilder":
        """Returns a builder that has the layer's own settings."""
        builder = copy.copy(self)
        builder.config = self.config.of_layer(number)
        return builder

    def with_norm_offset(self) -> "LayerBuilder":
        """Returns a builder for a family whose norms multiply by 1 plus their weights. The
        converter to GGUF has added the 1 already."""
        builder = copy.copy(self)
        builder._norm_offset = not self.weights.checkpoint.index.is_gguf
        return builder

    @property
    def head_dim(self) -> int:
        return self.config.integer("head_dim", default=self.hidden // self.heads)

    @property
    def biases(self) -> str:
        """The projections of attention that have a bias, in a family where all or none do."""
        return "qkvo" if self.config.flag("attention_bias") else ""

    def window(self, number: int | None = None) -> int:
        """Returns the window of a layer by `layer_types`, or that of all layers. It is 0 if there
        is none, or if no request can outgrow it."""
        config = self.config
        if number is not None:
            if (kind := config.texts("layer_types")[number]) == "full_attention":
                return 0
            if kind != "sliding_attention":
                raise SetupError(f"config.json: the layer type {kind} is not supported.")
        elif "sliding_window" not in config:
            return 0
        window = config.integer("sliding_window")
        return window if window < context_length(config) else 0

    def plain_norm(self, size: int) -> Norm:
        """Builds an RMSNorm that has no weights."""
        return Norm(self.weights.ones(size), self.epsilon)

    def norm(self, prefix: str, size: int | None = None, epsilon: float | None = None) -> Norm:
        """Builds an RMSNorm. It may have a bias, which quantisers that smooth outliers can add."""
        size, weights = size or self.hidden, self.weights
        stored, bias = weights.checkpoint.tensor(f"{prefix}.weight", size), f"{prefix}.bias"
        raised = replace(stored, read=lambda: 1 + stored.read().float())
        return Norm(
            weight=weights.floats(raised if self._norm_offset else stored),
            epsilon=epsilon or self.epsilon,
            bias=weights.vector(bias, size) if bias in weights.checkpoint else None,
        )

    def attention(
        self,
        prefix: str,
        biases: str = "",
        scale: float | None = None,
        norms: Literal["each head", "all heads"] | None = None,
        gated: bool = False,
        window: int = 0,
        projections: str = "qkv",
    ) -> GroupedAttention:
        """Builds grouped-query attention. `biases` has the letters of the projections with a bias,
        and `norms` says what the norms of the queries and of the keys span. `projections` has the
        letters of those that the layer has."""
        weights, group, dim = self.weights, self.tp_group, check_aligned("head_dim", self.head_dim)
        kv_heads = self.config.integer("num_key_value_heads", default=self.heads)
        if self.heads % kv_heads:
            raise SetupError(f"config.json: {self.heads} heads cannot share {kv_heads} KV heads.")
        local_kv = group.kv_heads(kv_heads)
        normed = projections[:2] if norms == "each head" else ""
        whole, own = {}, {}
        for x, total, heads, width in (
            ("q", self.heads, self.local_heads, dim * (1 + gated)),
            ("k", kv_heads, local_kv, dim),
            ("v", kv_heads, local_kv, dim),
        ):
            whole[x], own[x] = total * width, range(heads.start * width, heads.stop * width)
        # A norm across heads gathers its columns, so no two ranks compute the same ones.
        rows = own | {x: group.shard(whole[x]) for x in "qk" if norms == "all heads"}
        qkv = (
            rows_of(
                weights.projection(f"{prefix}.{x}_proj", whole[x], self.hidden, x in biases),
                rows[x],
            )
            for x in projections
        )
        return GroupedAttention(
            qkv=weights.joined([[each] for each in qkv]),
            widths=[len(rows[x]) for x in projections],
            output=weights.split_linear(
                f"{prefix}.o_proj", self.hidden, self.heads * dim, bias="o" in biases
            ),
            heads=len(self.local_heads),
            cache=CacheSpec(len(local_kv), 2 * dim, window=window),
            scale=scale or dim**-0.5,
            head_norms=[self.norm(f"{prefix}.{x}_norm", dim) for x in normed],
            norms_across_heads=[
                NormAcrossHeads(self.norm(f"{prefix}.{x}_norm", whole[x]), group, whole[x], own[x])
                for x in "qk"
                if norms == "all heads"
            ],
            gated=gated,
        )

    def sinks(self, prefix: str) -> Tensor:
        """Returns the sinks of this rank's heads."""
        whole = self.weights.checkpoint.tensor(f"{prefix}.sinks", self.heads)
        return self.weights.floats(rows_of(whole, self.local_heads))

    def only_mlp(self, prefix: str, bias: bool = False) -> MLP:
        """Builds an MLP of a model without experts, whose MLPs are most of its weights."""
        return self.mlp(prefix, self.config.integer("intermediate_size"), Use.BULK, bias)

    def mlp(self, prefix: str, width: int, use: Use = Use.OTHER, bias: bool = False) -> MLP:
        weights, shard = self.weights, self.tp_group.shard(width)
        halves = (
            weights.projection(f"{prefix}.{name}", width, self.hidden, bias)
            for name in _GATE_AND_UP
        )
        return MLP(
            weights.joined(
                [[rows_of(half, shard)] for half in halves], True, use, None, self._activation
            ),
            weights.split_linear(f"{prefix}.down_proj", self.hidden, width, use, bias),
        )

    def experts(self, prefix: str, count: int, width: int, bias: bool = False) -> Experts:
        """Builds this rank's share of a layer's routed experts."""

        def each(name: str, outputs: int, inputs: int) -> list[LazyTensor]:
            names = (f"{prefix}.{n}.{name}" for n in range(count))
            return [self.weights.projection(each, outputs, inputs, bias) for each in names]

        gates, ups = (each(name, width, self.hidden) for name in _GATE_AND_UP)
        downs = each("down_proj", self.hidden, width)
        weights, rank_info = self.weights, self.weights.rank_info
        expert_map = ExpertMap(rank_info, count, weights.device)
        kept = expert_map.local_experts
        inner, outer = map(rank_info.etp_group.shard, (width, self.hidden))
        halves = [[rows_of(each, inner) for each in half] for half in (gates, ups)]
        return Experts(
            weights.joined(halves, True, Use.BULK, kept, self._activation),
            weights.matrices([rows_of(down, outer) for down in downs], False, Use.BULK, kept),
            expert_map,
        )

    def router(
        self,
        prefix: str,
        experts: int,
        rule: RoutingRule,
        bias: Tensor | None = None,
        linear_bias: bool = False,
    ) -> Router:
        """Builds a router. `bias` is added to the scores only for ranking them. `linear_bias` says
        that the gate has a bias of its own, which is added to the logits."""
        eligible = experts // rule.groups * min(rule.kept_groups, rule.groups)
        if experts % rule.groups or rule.chosen > eligible:
            raise SetupError(
                f"config.json: {rule.chosen} of {experts} experts cannot be chosen from "
                f"{rule.kept_groups} of {rule.groups} groups."
            )
        gate = self.weights.linear(prefix, experts, self.hidden, Use.EXACT, linear_bias)
        return Router(gate, rule, bias)

    def layer(self, prefix: str, attention: Attention, feed_forward: FeedForward) -> Layer:
        before, after = f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"
        return Layer(self.norm(before), attention, self.norm(after), feed_forward)

    def mtp(self, block: BuildLayer) -> MtpLayer | None:
        """Builds an MTP layer that is stored as one more layer after the last, if there is one."""
        if not mtp_layers(self.config):
            return None
        number = self.config.integer("num_hidden_layers")
        prefix = f"model.layers.{number}"
        return MtpLayer(
            token_norm=self.norm(f"{prefix}.enorm"),
            hidden_norm=self.norm(f"{prefix}.hnorm"),
            merge=self.weights.split_linear(f"{prefix}.eh_proj", self.hidden, 2 * self.hidden),
            layer=block(self, prefix, number),
            norm=self.norm(f"{prefix}.shared_head.norm"),
        )

    def decoder(self, layer: BuildLayer, rope: Rope | None = None) -> Decoder:
        """Builds the whole model. By default, RoPE turns all of a head."""
        vocabulary, count = map(self.config.integer, ("vocab_size", "num_hidden_layers"))
        embedding, head = self._embedding_and_head()
        return Decoder(
            embedding=self.weights.embedding(embedding, vocabulary, self.hidden, embedding == head),
            rope=rope or read_rope(self.config, self.head_dim),
            layers=[layer(self, f"model.layers.{number}", number) for number in range(count)],
            norm=self.norm("model.norm"),
            head=self.head(),
        )

    def head(self) -> SplitLinear:
        embedding, head = self._embedding_and_head()
        use = Use.TIED if embedding == head else Use.OTHER
        return self.weights.split_linear(head, self.config.integer("vocab_size"), self.hidden, use)

    def _embedding_and_head(self) -> tuple[str, str]:
        """Returns the names of the embedding and the head. If they are tied, either one stands in
        for the other. A checkpoint that has both gets both, as in transformers, because fine-tuning
        may have moved them apart."""
        both = "model.embed_tokens", "lm_head"
        kinds, checkpoint = ("weight", "qweight", "weight_packed"), self.weights.checkpoint
        stored = [name for name in both if any(f"{name}.{kind}" in checkpoint for kind in kinds)]
        if self.config.flag("tie_word_embeddings") and len(stored) == 1:
            return stored[0], stored[0]
        return both
