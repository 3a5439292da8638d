"""The layers that families have in common, under the hub's usual names."""

from collections.abc import Callable

from baton.shared.errors import SetupError
from baton.shared.layers.attention import GroupedAttention
from baton.shared.layers.decoder import Decoder, FeedForward, Layer
from baton.shared.layers.mlp import MLP
from baton.shared.layers.norm import RMSNorm
from baton.shared.layers.rope import Rope
from baton.shared.models.checkpoint import concatenated
from baton.shared.models.config import ModelConfig
from baton.shared.models.weights import ALIGNMENT, Weights
from baton.shared.moe.routing import Router
from baton.shared.ops.interface import CacheSpec


class Parts:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        config.require("hidden_act", "silu")
        config.require("attention_bias", False)
        config.require("mlp_bias", False)
        self.config = config
        self.weights = weights
        self.hidden = config.integer("hidden_size")
        self.heads = config.integer("num_attention_heads")

    @property
    def head_dim(self) -> int:
        return self.config.integer("head_dim", default=self.hidden // self.heads)

    def norm(self, at: str, size: int | None = None) -> RMSNorm:
        weight = self.weights.vector(f"{at}.weight", size or self.hidden)
        return RMSNorm(weight, self.config.number("rms_norm_eps", default=1e-6))

    def attention(self, at: str, scale: float | None = None) -> GroupedAttention:
        dim, kv_heads = (
            self.head_dim,
            self.config.integer("num_key_value_heads", default=self.heads),
        )
        if dim % ALIGNMENT or self.heads % kv_heads:
            raise SetupError(
                f"{self.heads} heads of {dim} on {kv_heads} KV heads are not supported: the size "
                f"must be a multiple of {ALIGNMENT}, and the groups must be equal."
            )
        qkv = [
            self.weights.projection(f"{at}.{name}_proj", heads * dim, self.hidden)
            for name, heads in (("q", self.heads), ("k", kv_heads), ("v", kv_heads))
        ]
        return GroupedAttention(
            qkv=self.weights.matrices([concatenated(qkv)]),
            output=self.weights.linear(f"{at}.o_proj", self.hidden, self.heads * dim),
            heads=self.heads,
            cache=CacheSpec(kv_heads, 2 * dim),
            scale=scale or dim**-0.5,
        )

    def mlp(self, at: str, width: int) -> MLP:
        halves = [
            self.weights.projection(f"{at}.{n}_proj", width, self.hidden) for n in ("gate", "up")
        ]
        gate_up = self.weights.matrices([concatenated(halves)], gated=True)
        return MLP(gate_up, self.weights.linear(f"{at}.down_proj", self.hidden, width))

    def router(self, at: str, experts: int) -> Router:
        chosen = self.config.integer("num_experts_per_tok")
        if chosen > experts:
            raise SetupError(f"config.json: num_experts_per_tok is {chosen}, of {experts} experts.")
        return Router(self.weights.linear(at, experts, self.hidden, exact=True), chosen)

    def layer(self, at: str, attention: GroupedAttention, feed_forward: FeedForward) -> Layer:
        before, after = f"{at}.input_layernorm", f"{at}.post_attention_layernorm"
        return Layer(self.norm(before), attention, self.norm(after), feed_forward)

    def decoder(self, layer: Callable[[str, int], Layer]) -> Decoder:
        """`layer` builds one from its prefix and its number."""
        vocabulary, count = map(self.config.integer, ("vocab_size", "num_hidden_layers"))
        head = "model.embed_tokens" if self.config.flag("tie_word_embeddings") else "lm_head"
        return Decoder(
            embedding=self.weights.table("model.embed_tokens.weight", vocabulary, self.hidden),
            rope=Rope.of(self.config, self.head_dim),
            layers=[layer(f"model.layers.{number}", number) for number in range(count)],
            norm=self.norm("model.norm"),
            head=self.weights.linear(head, vocabulary, self.hidden),
        )
