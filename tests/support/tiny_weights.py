"""Random tensors for a tiny checkpoint."""

import torch

from tests.support.tiny_configs import DENSE, Config


class Weights:
    """Random tensors under their hub names, scaled so that every part moves the logits."""

    def __init__(self, config: Config, seed: int) -> None:
        self.config = config
        self.hidden: int = config["hidden_size"]
        self.is_hybrid = "linear_num_key_heads" in config  # Its norms' weights are stored less 1.
        self.rng = torch.Generator().manual_seed(seed)
        self.tensors: dict[str, torch.Tensor] = {}

    def add(self, name: str, *shape: int, std: float, mean: float = 0.0) -> None:
        self.tensors[name] = mean + std * torch.randn(shape, generator=self.rng)

    def linear(self, name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        self.add(f"{name}.weight", rows, columns, std=gain * columns**-0.5)
        if self.has_bias(name):
            self.add(f"{name}.bias", rows, std=0.5)

    def has_bias(self, name: str) -> bool:
        c = self.config
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            return c["model_type"] == "qwen2" or bool(c.get("attention_bias"))
        if name.endswith("o_proj"):
            return c["model_type"] != "glm4_moe" and bool(c.get("attention_bias"))
        return ".mlp." in name and bool(c.get("mlp_bias"))

    def norm(self, name: str, size: int, mean: float = 1.0) -> None:
        self.add(f"{name}.weight", size, std=0.2, mean=mean - self.is_hybrid)

    def mlp(self, at: str, width: int, names: str = "gate_proj up_proj down_proj") -> None:
        gate, up, down = names.split()
        self.linear(f"{at}.{gate}", width, self.hidden)
        self.linear(f"{at}.{up}", width, self.hidden)
        self.linear(f"{at}.{down}", self.hidden, width)

    def grouped_attention(self, at: str) -> None:
        c, heads = self.config, self.config["num_attention_heads"]
        dim = c.get("head_dim", self.hidden // heads)
        self.linear(f"{at}.q_proj", heads * dim * (1 + self.is_hybrid), self.hidden, gain=2.0)
        self.linear(f"{at}.k_proj", c["num_key_value_heads"] * dim, self.hidden)
        self.linear(f"{at}.v_proj", c["num_key_value_heads"] * dim, self.hidden)
        self.linear(f"{at}.o_proj", self.hidden, heads * dim)
        if c["model_type"] == "minimax_m2":
            self.norm(f"{at}.q_norm", heads * dim, mean=1.5)
            self.norm(f"{at}.k_norm", c["num_key_value_heads"] * dim)
        elif c["model_type"].startswith("qwen3") or c.get("use_qk_norm"):
            self.norm(f"{at}.q_norm", dim, mean=1.5)
            self.norm(f"{at}.k_norm", dim)

    def delta_net(self, at: str) -> None:
        c, heads = self.config, self.config["linear_num_value_heads"]
        values = heads * c["linear_value_head_dim"]
        channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
        outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
        if c["model_type"] == "qwen3_next":
            outputs = {"qkvz": channels + values, "ba": 2 * heads}
        for name, rows in outputs.items():
            self.linear(f"{at}.in_proj_{name}", rows, self.hidden)
        self.add(f"{at}.conv1d.weight", channels, 1, c["linear_conv_kernel_dim"], std=0.5)
        self.add(f"{at}.A_log", heads, std=2.0, mean=-3.0)  # Some heads remember for long.
        self.add(f"{at}.dt_bias", heads, std=1.0)
        self.add(f"{at}.norm.weight", c["linear_value_head_dim"], std=0.2, mean=1.0)
        self.linear(f"{at}.out_proj", self.hidden, values)

    def latent_attention(self, at: str) -> None:
        c, heads = self.config, self.config["num_attention_heads"]
        nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        q_rank, kv_rank = c["q_lora_rank"], c["kv_lora_rank"]
        if q_rank is None:
            self.linear(f"{at}.q_proj", heads * (nope + rope), self.hidden)
        else:
            self.linear(f"{at}.q_a_proj", q_rank, self.hidden, gain=2.0)
            self.norm(f"{at}.q_a_layernorm", q_rank)
            self.linear(f"{at}.q_b_proj", heads * (nope + rope), q_rank)
        self.linear(f"{at}.kv_a_proj_with_mqa", kv_rank + rope, self.hidden, gain=1.5)
        self.norm(f"{at}.kv_a_layernorm", kv_rank)
        self.linear(f"{at}.kv_b_proj", heads * (nope + value), kv_rank)
        self.linear(f"{at}.o_proj", self.hidden, heads * value)
        layer = int(at.split(".")[2])
        if "index_topk" in c and c.get("index_topk_pattern", "")[layer : layer + 1] != "S":
            index_heads, dim = c["index_n_heads"], c["index_head_dim"]
            self.linear(f"{at}.indexer.wq_b", index_heads * dim, q_rank)
            self.linear(f"{at}.indexer.wk", dim, self.hidden)
            self.norm(f"{at}.indexer.k_norm", dim)
            self.add(f"{at}.indexer.k_norm.bias", dim, std=0.2)
            self.linear(f"{at}.indexer.weights_proj", index_heads, self.hidden)

    def feed_forward(self, at: str, dense: bool) -> None:
        c = self.config
        if dense or c["model_type"] in DENSE:
            self.mlp(f"{at}.mlp", c["intermediate_size"])
        elif c["model_type"] == "granitemoe":
            at, experts, width = (
                f"{at}.block_sparse_moe",
                c["num_local_experts"],
                c["intermediate_size"],
            )
            self.linear(f"{at}.router.layer", experts, self.hidden)
            self.add(
                f"{at}.input_linear.weight", experts, 2 * width, self.hidden, std=self.hidden**-0.5
            )
            self.add(f"{at}.output_linear.weight", experts, self.hidden, width, std=width**-0.5)
        elif c["model_type"] in ("mixtral", "minimax_m2"):
            if c["model_type"] == "minimax_m2":
                bias = f"{at}.block_sparse_moe.e_score_correction_bias"
                self.add(bias, c["num_local_experts"], std=0.1)
            self.linear(f"{at}.block_sparse_moe.gate", c["num_local_experts"], self.hidden)
            for e in range(c["num_local_experts"]):
                self.mlp(f"{at}.block_sparse_moe.experts.{e}", c["intermediate_size"], "w1 w3 w2")
        else:
            experts = c.get("num_experts") or c["n_routed_experts"]
            width = c["moe_intermediate_size"]
            self.linear(f"{at}.mlp.gate", experts, self.hidden)
            if c.get("topk_method") == "noaux_tc" or c["model_type"] == "glm4_moe":
                self.add(f"{at}.mlp.gate.e_score_correction_bias", experts, std=0.1)
            for e in range(experts):
                self.mlp(f"{at}.mlp.experts.{e}", width)
            if self.is_hybrid:
                self.mlp(f"{at}.mlp.shared_expert", c["shared_expert_intermediate_size"])
                self.linear(f"{at}.mlp.shared_expert_gate", 1, self.hidden)
            if "n_shared_experts" in c:
                self.mlp(f"{at}.mlp.shared_experts", width * c["n_shared_experts"])

    def is_dense(self, layer: int) -> bool:
        c = self.config
        between_sparse = (layer + 1) % c.get("decoder_sparse_step", 1) != 0
        return (
            layer < c.get("first_k_dense_replace", 0)
            or layer in c.get("mlp_only_layers", ())
            or between_sparse
        )

    def layer(self, at: str, number: int) -> None:
        self.norm(f"{at}.input_layernorm", self.hidden)
        if self.config.get("layer_types", [])[number : number + 1] == ["linear_attention"]:
            self.delta_net(f"{at}.linear_attn")
        elif "kv_lora_rank" in self.config:
            self.latent_attention(f"{at}.self_attn")
        else:
            self.grouped_attention(f"{at}.self_attn")
        self.norm(f"{at}.post_attention_layernorm", self.hidden)
        self.feed_forward(at, dense=self.is_dense(number))

    def build(self) -> dict[str, torch.Tensor]:
        c, tensors = self.config, self.tensors
        self.add("model.embed_tokens.weight", c["vocab_size"], self.hidden, std=1.0)
        self.norm("model.norm", self.hidden)
        self.linear("lm_head", c["vocab_size"], self.hidden, gain=3.0)
        for layer in range(c["num_hidden_layers"] + c.get("num_nextn_predict_layers", 0)):
            at = f"model.layers.{layer}"
            self.layer(at, layer)
            if layer >= c["num_hidden_layers"]:  # MTP, with copies of the embedding and the head
                for name in ("enorm", "hnorm", "shared_head.norm"):
                    self.norm(f"{at}.{name}", self.hidden)
                self.linear(f"{at}.eh_proj", self.hidden, 2 * self.hidden)
                tensors[f"{at}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
                tensors[f"{at}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        if c.get("mtp_num_hidden_layers"):
            self.layer("mtp.layers.0", c["num_hidden_layers"])
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                self.norm(f"mtp.{name}", self.hidden)
            self.linear("mtp.fc", self.hidden, 2 * self.hidden)
        return tensors
