"""Gives a checkpoint's tensors one set of names, however it was saved.

The names are those of transformers' modules, except that each expert has matrices of its own, such
as `model.layers.0.mlp.experts.7.up_proj.weight`.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from baton.shared.errors import SetupError
from baton.shared.models.stored_tensor import StoredTensor

_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # A multimodal model holds the text model, by its publisher's name or by transformers'.
        (r"^(model\.)?language_model\.", ""),
        (r"^model\.blocks\.", "model.layers."),  # as transformers saves Kimi K2.5
        # A base model is saved without `model.`, and a wrapped model with one too many.
        (r"^(?=(embed_tokens\w*|layers|norm|per_layer_\w+)\.)", "model."),
        (r"^model\.(?=(model|lm_head)\.)", ""),
        # Mixtral's, MiniMax's and Granite's publishers have names of their own.
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.e_score_correction_bias$", ".mlp.gate.e_score_correction_bias"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight$", ".experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
    )
]
# DeepSeek-V4's publisher has names of its own, which mean other things in other families.
_DEEPSEEK_V4 = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?embed\.", "embed_tokens."),
        (r"^(model\.)?head\.", "lm_head."),
        (r"hc_head_", "hc_head.hc_"),
        (r"^hc_head\.", "model.hc_head."),
        (r"\.hc_(attn|ffn)_", r".\1_hc."),
        (r"\.attn\.", ".self_attn."),
        (r"\.ffn\.", ".mlp."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attn_sink$", ".sinks"),
        (r"(\.w\w+|_proj)\.scale$", r"\1.weight_scale_inv"),
        (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
        (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
        (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
        (r"\.ape$", ".position_bias"),
        (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    )
]
_GPT_OSS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_blocks|_scales|_bias)?")
_GPT_OSS_KINDS = {None: "weight", "_blocks": "weight", "_scales": "weight_scale", "_bias": "bias"}
_FUSED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_scale_inv)?")
_NORM_BIAS = re.compile(r".*(layernorm|\.norm|self_attn\.[qk]_norm)\.bias")


def named(tensors: Iterable[StoredTensor], from_ascend: bool) -> dict[str, StoredTensor]:
    """Returns the tensors under the names that the model families ask for."""
    stored = list(tensors)
    first = _DEEPSEEK_V4 if any("hc_head" in tensor.name for tensor in stored) else []
    whole = {_renamed(tensor.name, first + _RENAMINGS): tensor for tensor in stored}
    _check_fused_scales(whole)
    split = _gpt_oss_parts if any(name.endswith(".down_proj_bias") for name in whole) else _parts
    found = dict(part for name, tensor in whole.items() for part in split(name, tensor))
    if from_ascend:
        return found
    # An RMSNorm has no bias, so transformers passes over such a tensor.
    return {name: tensor for name, tensor in found.items() if not _NORM_BIAS.fullmatch(name)}


def _renamed(name: str, renamings: Iterable[tuple[re.Pattern[str], str]]) -> str:
    for pattern, replacement in renamings:
        name = pattern.sub(replacement, name)
    return name


def _check_fused_scales(tensors: Mapping[str, StoredTensor]) -> None:
    """FP8 scales can be split between the gate and the up matrix only if no block spans both.
    Blocks are a power of two high, so that is when each scale covers such a number of rows."""
    for name, values in tensors.items():
        if name.endswith(".gate_up_proj") and (scales := tensors.get(f"{name}_scale_inv")):
            rows, blocks = (math.prod(tensor.shape[:2]) for tensor in (values, scales))
            if not blocks or rows % blocks or (rows // blocks).bit_count() != 1:
                raise SetupError(
                    f"The blocks of {scales.name} span the gate and the up matrix. Save the "
                    "checkpoint with save_original_format=True."
                )


def _parts(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits a fused tensor into each expert's matrices, and yields any other as it is."""
    if not (fused := _FUSED.fullmatch(name)):
        yield name, tensor
        return
    prefix, matrices, kind = fused[1], fused[2].split("_"), "weight" + (fused[3] or "")
    if len(tensor.shape) != 3 or tensor.shape[1] % len(matrices):
        raise SetupError(
            f"The tensor {tensor.name} has shape {list(tensor.shape)}, which is not "
            f"[experts, {'2 x ' * (len(matrices) - 1)}outputs, inputs]."
        )
    rows = tensor.shape[1] // len(matrices)
    for expert in range(tensor.shape[0]):
        for place, matrix in enumerate(matrices):
            part = replace(tensor, expert=expert, rows=(place * rows, (place + 1) * rows))
            yield f"{prefix}.{expert}.{matrix}_proj.{kind}", part


def _gpt_oss_parts(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Splits gpt-oss's fused tensors, in which gate and up outputs alternate, and matrices of
    floats have a column for each output."""
    if not (fused := _GPT_OSS.fullmatch(name)):
        yield name, tensor
        return
    matrices, kind, transposed = fused[2].split("_"), _GPT_OSS_KINDS[fused[3]], not fused[3]
    if len(tensor.shape) < 2 or (transposed and len(tensor.shape) != 3):
        raise SetupError(
            f"The tensor {tensor.name} has shape {list(tensor.shape)}, which is no stack."
        )
    outputs, whole = tensor.shape[1 + transposed], replace(tensor, transposed=transposed)
    for expert in range(tensor.shape[0]):
        for place, matrix in enumerate(matrices):
            part = replace(whole, expert=expert, rows=(place, outputs), step=len(matrices))
            yield f"{fused[1]}.{expert}.{matrix}_proj.{kind}", part
