"""DeepSeek-V4: compressed attention, several residual streams, and a clamped SwiGLU. In the first
layers a table gives each token its experts."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from baton.shared.errors import SetupError
from baton.shared.layers.decoder import Decoder, Function, Layer, MtpLayer
from baton.shared.layers.moe import MoE
from baton.shared.layers.streams import (
    HyperConnection,
    StreamDecoder,
    StreamHead,
    StreamLayer,
    StreamMtpLayer,
)
from baton.shared.models.builder import LayerBuilder
from baton.shared.models.compressed_builder import WINDOWED, CompressedBuilder
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.precision import Use
from baton.shared.models.weights import ALIGNMENT
from baton.shared.ops.interface import Activation, Ops, RoutingRule, Scoring, StreamRule


def decoder(builder: LayerBuilder) -> Decoder:
    config, attention = builder.config, CompressedBuilder(builder)
    kinds = config.texts("layer_types")
    hashed = [n for n, kind in enumerate(config.texts("mlp_layer_types")) if kind == "hash_moe"]
    chosen = config.integer("num_experts_per_tok")
    width = chosen + -chosen % ALIGNMENT
    columns = {number: range(at * width, (at + 1) * width) for at, number in enumerate(hashed)}

    def layer(builder: LayerBuilder, prefix: str, number: int) -> Layer:
        return _layer(builder, prefix, attention, kinds[number], columns.get(number))

    plain = builder.decoder(layer, attention.rope)
    parts: dict[str, Any] = vars(plain) | {
        "norm": _head(builder, "model", "model.norm"),
        "token_inputs": _fixed_experts(builder, hashed, width) if hashed else None,
    }
    return StreamDecoder(**parts, streams=config.integer("hc_mult"))


def mtp(builder: LayerBuilder) -> MtpLayer | None:
    weights, hidden = builder.weights, builder.hidden
    if "mtp.0.enorm.weight" not in weights.checkpoint:
        return None
    # The converter to GGUF joins the two projections, and stores the layer's head as the model's.
    is_gguf = weights.checkpoint.index.is_gguf
    merge, inputs = ("mtp.0.eh_proj", 2 * hidden) if is_gguf else ("mtp.0.h_proj", hidden)
    return StreamMtpLayer(
        token_norm=builder.norm("mtp.0.enorm"),
        token_projection=None if is_gguf else weights.split_linear("mtp.0.e_proj", hidden, hidden),
        hidden_norm=builder.norm("mtp.0.hnorm"),
        merge=weights.split_linear(merge, hidden, inputs),
        layer=_layer(builder, "mtp.0", CompressedBuilder(builder), WINDOWED, None),
        norm=_head(builder, "model" if is_gguf else "mtp.0", "mtp.0.norm"),
    )


def _layer(
    builder: LayerBuilder,
    prefix: str,
    attention: CompressedBuilder,
    kind: str,
    fixed_experts: range | None,
) -> Layer:
    return StreamLayer(
        attention_connection=_connection(builder, f"{prefix}.attn_hc."),
        attention_norm=builder.norm(f"{prefix}.input_layernorm"),
        attention=attention.attention(f"{prefix}.self_attn", kind),
        feed_forward_connection=_connection(builder, f"{prefix}.ffn_hc."),
        feed_forward_norm=builder.norm(f"{prefix}.post_attention_layernorm"),
        feed_forward=_moe(builder, f"{prefix}.mlp", is_hashed=bool(fixed_experts)),
        fixed_experts=fixed_experts,
    )


def _moe(builder: LayerBuilder, prefix: str, is_hashed: bool) -> MoE:
    config = builder.config
    config.require("scoring_func", "sqrtsoftplus")
    config.pass_over("norm_topk_prob", True)
    builder = builder.with_activation(Activation(limit=config.positive("swiglu_limit")))
    count, width = config.integer("n_routed_experts"), config.integer("moe_intermediate_size")
    rule = RoutingRule(
        chosen=config.integer("num_experts_per_tok"),
        scoring=Scoring.SQRT_SOFTPLUS,
        scale=config.number("routed_scaling_factor"),
    )
    name = f"{prefix}.gate.e_score_correction_bias"
    bias = None if is_hashed else builder.weights.vector(name, count)
    return MoE(
        router=builder.router(f"{prefix}.gate", count, rule, bias),
        experts=builder.experts(f"{prefix}.experts", count, width),
        shared=builder.mlp(f"{prefix}.shared_experts", width, bias=config.flag("mlp_bias")),
    )


def _connection(builder: LayerBuilder, stem: str, only_reads: bool = False) -> HyperConnection:
    config, weights = builder.config, builder.weights
    rule = StreamRule(
        config.integer("hc_mult"), config.integer("hc_sinkhorn_iters"), config.number("hc_eps")
    )
    n, width = rule.streams, rule.streams * builder.hidden
    outputs = n if only_reads else (2 + n) * n
    logits = weights.checkpoint.tensor(f"{stem}fn", outputs, width)
    return HyperConnection(
        norm=builder.plain_norm(width),
        logits=weights.matrices([logits], use=Use.EXACT),
        scales=weights.vector(f"{stem}scale", 1 if only_reads else 3),
        biases=weights.vector(f"{stem}base", outputs),
        rule=rule,
    )


def _head(builder: LayerBuilder, prefix: str, norm: str) -> StreamHead:
    connection = _connection(builder, f"{prefix}.hc_head.hc_", only_reads=True)
    return StreamHead(connection, builder.norm(norm))


def _fixed_experts(builder: LayerBuilder, layers: list[int], width: int) -> Function:
    """Returns the look-up of each token's experts in these layers. They are stored as floats, in
    `width` columns for each layer, so that they travel as activations do."""
    tokens, chosen, count = map(
        builder.config.integer, ("vocab_size", "num_experts_per_tok", "n_routed_experts")
    )

    def padded(source: LazyTensor) -> Tensor:
        if not torch.equal(table := source.read(), table.clamp(0, count - 1)):
            raise SetupError(f"The tensor {source.name} names an expert that does not exist.")
        return functional.pad(table.float(), (0, width - chosen))

    tables = []
    for number in layers:
        name = f"model.layers.{number}.mlp.gate.tid2eid"
        source = builder.weights.checkpoint.tensor(name, tokens, chosen, dtypes=("I32", "I64"))
        read = functools.partial(padded, source)
        tables.append(builder.weights.floats(LazyTensor(source.name, (tokens, width), read)))

    def look_up(ops: Ops, embedded: Tensor) -> Tensor:
        return functools.reduce(ops.concat, [ops.embed(table, 1.0) for table in tables])

    return look_up
