"""The names that are particular to GGUF files of gpt-oss, Gemma 4 and DeepSeek-V4."""

from baton.shared.models.gguf.architectures import Config


def _weights(stems: dict[str, str]) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in stems.items()}


def _compressor(theirs: str, ours: str) -> dict[str, str]:
    parts = {"kv": "kv_proj.weight", "gate": "gate_proj.weight", "norm": "kv_norm.weight"}
    parts["ape"] = "position_bias"
    return {f"{theirs}_{key}.weight": f"{ours}.{name}" for key, name in parts.items()}


_CONNECTION = "fn", "base", "scale"
_INDEXER = "self_attn.compressor.indexer"
_SINKS = {"attn_sinks.weight": "self_attn.sinks"}
_GPT_OSS = _SINKS | {f"ffn_gate_inp.{kind}": f"mlp.router.{kind}" for kind in ("weight", "bias")}
_GEMMA4 = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    # Beside NVFP4 these include the matrices' own factors, which comes to the same.
    "ffn_down_exps.scale": "router.per_expert_scale",
} | _weights(
    {
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
        "ffn_gate_inp": "router.proj",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }
)
_DEEPSEEK_V4 = {
    **_SINKS,
    "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
    **{f"hc_{x}_{part}.weight": f"{x}_hc.{part}" for x in ("attn", "ffn") for part in _CONNECTION},
    **_compressor("attn_compressor", "self_attn.compressor"),
    **_compressor("indexer_compressor", _INDEXER),
} | _weights(
    {
        "attn_q_a_norm": "self_attn.q_a_norm",
        "attn_kv": "self_attn.kv_proj",
        "attn_kv_a_norm": "self_attn.kv_norm",
        "attn_output_a": "self_attn.o_a_proj",
        "attn_output_b": "self_attn.o_b_proj",
        "indexer.attn_q_b": f"{_INDEXER}.q_b_proj",
        "indexer.proj": f"{_INDEXER}.scorer.weights_proj",
    }
)
_IN_LAYER = {"gpt_oss": _GPT_OSS, "gemma4_text": _GEMMA4, "deepseek_v4": _DEEPSEEK_V4}
OUTER = {
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    **_weights({f"nextn.{side}_projection": f"{side}_projection" for side in ("pre", "post")}),
    **{f"output_hc_{part}.weight": f"model.hc_head.hc_{part}" for part in _CONNECTION},
}
_OF_A_CACHE = tuple(f"self_attn.{name}." for name in ("k_proj", "v_proj", "k_norm"))


def in_layer(config: Config) -> dict[str, str]:
    """Returns the names of a layer's tensors that this family has in place of the usual ones."""
    return _IN_LAYER.get(config["model_type"], {})


def adjusted(name: str, layer: int, config: Config) -> str | None:
    """Turns the usual name of a layer's tensor into the family's whole name, or into None if it
    goes unused. Gemma's layers that read another's cache may have weights for one of their own."""
    if config["model_type"] == "deepseek_v4" and layer >= config["num_hidden_layers"]:
        return f"mtp.{layer - config['num_hidden_layers']}.{name.removeprefix('shared_head.')}"
    if config["model_type"] != "gemma4_text":
        return f"model.layers.{layer}.{name}"
    shares = layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    if shares and name.startswith(_OF_A_CACHE):
        return None
    return f"model.layers.{layer}.{name.replace('mlp.experts.', 'experts.')}"
