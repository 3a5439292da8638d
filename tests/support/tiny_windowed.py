"""Random tensors for the families with windows, whose layers differ most from the usual ones."""

import torch

from tests.support.tiny_weights import Weights


class GptOss(Weights):
    def layer(self, at, number):
        c, hidden = self.config, self.hidden
        experts, width = c["num_local_experts"], c["intermediate_size"]
        self.norm(f"{at}.input_layernorm", hidden)
        self.grouped_attention(f"{at}.self_attn")
        self.add(f"{at}.self_attn.sinks", c["num_attention_heads"], std=2.0, mean=2.0)
        self.norm(f"{at}.post_attention_layernorm", hidden)
        self.linear(f"{at}.mlp.router", experts, hidden)
        self.add(f"{at}.mlp.router.bias", experts, std=0.5)
        for name, inputs, outputs in (("gate_up", hidden, 2 * width), ("down", width, hidden)):
            self.add(f"{at}.mlp.experts.{name}_proj", experts, inputs, outputs, std=inputs**-0.5)
            self.add(f"{at}.mlp.experts.{name}_proj_bias", experts, outputs, std=0.3)


class Gemma4(Weights):
    def build(self):
        c, hidden = self.config, self.hidden
        if width := c.get("hidden_size_per_layer_input"):
            total, tokens = c["num_hidden_layers"] * width, c["vocab_size_per_layer_input"]
            self.add("model.embed_tokens_per_layer.weight", tokens, total, std=width**-0.5)
            self.linear("model.per_layer_model_projection", total, hidden)
            self.norm("model.per_layer_projection_norm", width)
        tensors = super().build()
        tensors["model.embed_tokens.weight"] *= hidden**-0.5
        return tensors

    def layer(self, at, number):
        c, hidden = self.config, self.hidden
        shares = number >= c["num_hidden_layers"] - c["num_kv_shared_layers"]
        self.attention(f"{at}.self_attn", c["layer_types"][number] == "full_attention", shares)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self.norm(f"{at}.{name}_layernorm", hidden)
        self.mlp(f"{at}.mlp", c["intermediate_size"] * (1 + (shares and c["use_double_wide_mlp"])))
        self.add(f"{at}.layer_scalar", 1, std=0.1, mean=0.8)
        if c.get("enable_moe_block"):
            self.experts(at)
        if width := c.get("hidden_size_per_layer_input"):
            self.linear(f"{at}.per_layer_input_gate", width, hidden)
            self.linear(f"{at}.per_layer_projection", hidden, width)
            self.norm(f"{at}.post_per_layer_input_norm", hidden)

    def attention(self, at, is_full, shares):
        c, heads = self.config, self.config["num_attention_heads"]
        dim, keys_only = c["global_head_dim" if is_full else "head_dim"], c["attention_k_eq_v"]
        keys_only &= is_full
        kv_heads = c["num_global_key_value_heads" if keys_only else "num_key_value_heads"]
        self.linear(f"{at}.q_proj", heads * dim, self.hidden)
        self.add(f"{at}.q_norm.weight", dim, std=0.2 * dim**-0.5, mean=1.5 * dim**-0.5)
        self.linear(f"{at}.o_proj", self.hidden, heads * dim)
        if not shares:
            self.norm(f"{at}.k_norm", dim)
            for name in "k" if keys_only else "kv":
                self.linear(f"{at}.{name}_proj", kv_heads * dim, self.hidden)

    def experts(self, at):
        count, width = self.config["num_experts"], self.config["moe_intermediate_size"]
        hidden = self.hidden
        self.linear(f"{at}.router.proj", count, hidden, gain=hidden**0.5)
        self.add(f"{at}.router.scale", hidden, std=0.2, mean=1.0)
        self.add(f"{at}.router.per_expert_scale", count, std=0.3, mean=1.0)
        self.add(f"{at}.experts.gate_up_proj", count, 2 * width, hidden, std=hidden**-0.5)
        self.add(f"{at}.experts.down_proj", count, hidden, width, std=width**-0.5)
        for side, number in (("post", 1), ("post", 2), ("pre", 2)):
            self.norm(f"{at}.{side}_feedforward_layernorm_{number}", hidden)


class Gemma4Assistant(Gemma4):
    def __init__(self, config, seed):
        super().__init__(config["text_config"], seed)
        self.whole = config

    def build(self):
        tensors, width = super().build(), self.whole["backbone_hidden_size"]
        del tensors["lm_head.weight"]
        self.linear("pre_projection", self.hidden, 2 * width)
        self.linear("post_projection", width, self.hidden)
        if self.whole["use_ordered_embeddings"]:
            self.linear("masked_embedding.centroids", self.whole["num_centroids"], self.hidden)
            order = torch.randperm(self.config["vocab_size"], generator=self.rng)
            tensors["masked_embedding.token_ordering"] = order
        return tensors


class DeepseekV4(Weights):
    def build(self):
        c, hidden = self.config, self.hidden
        self.add("embed.weight", c["vocab_size"], hidden, std=1.0)
        self.linear("head", c["vocab_size"], hidden, gain=3.0)
        self.ending("")
        for number in range(layers := c["num_hidden_layers"]):
            self.layer(f"layers.{number}", number)
        if c["num_nextn_predict_layers"]:
            self.layer("mtp.0", layers)
            self.ending("mtp.0.")
            for name in "eh":
                self.norm(f"mtp.0.{name}norm", hidden)
                self.linear(f"mtp.0.{name}_proj", hidden, hidden)
        return self.tensors

    def ending(self, stem):
        self.connection(f"{stem}hc_head", self.config["hc_mult"], scales=1)
        self.norm(f"{stem}norm", self.hidden)

    def connection(self, stem, outputs, scales):
        width = self.config["hc_mult"] * self.hidden
        self.add(f"{stem}_fn", outputs, width, std=width**-0.5)
        self.add(f"{stem}_base", outputs, std=0.5)
        self.add(f"{stem}_scale", scales, std=0.2, mean=0.7)

    def layer(self, at, number):
        c, streams = self.config, self.config["hc_mult"]
        for block in ("attn", "ffn"):
            self.connection(f"{at}.hc_{block}", (2 + streams) * streams, scales=3)
            self.norm(f"{at}.{block}_norm", self.hidden)
        self.attention(f"{at}.attn", c["compress_ratios"][number])
        count, width = c["n_routed_experts"], c["moe_intermediate_size"]
        self.linear(f"{at}.ffn.gate", count, self.hidden)
        if number < c["num_hash_layers"]:
            order = torch.rand(c["vocab_size"], count, generator=self.rng).argsort()
            self.tensors[f"{at}.ffn.gate.tid2eid"] = order[:, : c["num_experts_per_tok"]].clone()
        else:
            self.add(f"{at}.ffn.gate.bias", count, std=0.1)
        for name in (*(f"experts.{expert}" for expert in range(count)), "shared_experts"):
            self.mlp(f"{at}.ffn.{name}", width, "w1 w3 w2")

    def attention(self, at, ratio):
        c, heads, hidden = self.config, self.config["num_attention_heads"], self.hidden
        dim, rank, grouped = c["head_dim"], c["q_lora_rank"], c["o_groups"] * c["o_lora_rank"]
        self.linear(f"{at}.wq_a", rank, hidden)
        self.norm(f"{at}.q_norm", rank)
        self.linear(f"{at}.wq_b", heads * dim, rank)
        self.linear(f"{at}.wkv", dim, hidden)
        self.norm(f"{at}.kv_norm", dim, mean=1.5)
        self.add(f"{at}.attn_sink", heads, std=2.0, mean=2.0)
        self.linear(f"{at}.wo_a", grouped, heads * dim // c["o_groups"])
        self.linear(f"{at}.wo_b", hidden, grouped)
        if ratio == 128:
            self.compressor(f"{at}.compressor", c.get("compress_rate_hca", ratio), dim, shares=1)
        elif ratio:
            self.compressor(f"{at}.compressor", ratio, dim, shares=2)
            self.compressor(f"{at}.indexer.compressor", ratio, c["index_head_dim"], shares=2)
            self.linear(f"{at}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
            self.linear(f"{at}.indexer.weights_proj", c["index_n_heads"], hidden)

    def compressor(self, at, rate, dim, shares):
        self.linear(f"{at}.wkv", shares * dim, self.hidden)
        self.linear(f"{at}.wgate", shares * dim, self.hidden)
        self.add(f"{at}.ape", rate, shares * dim, std=1.0)
        self.norm(f"{at}.norm", dim, mean=1.5)


WEIGHTS = {
    "deepseek_v4": DeepseekV4,
    "gemma4_assistant": Gemma4Assistant,
    "gemma4_text": Gemma4,
    "gemma4_unified_assistant": Gemma4Assistant,
    "gemma4_unified_text": Gemma4,
    "gpt_oss": GptOss,
}
