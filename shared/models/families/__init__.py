"""The model families. Each file states how its models differ from what builder.py builds."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.shared.layers.assistant import Assistant
from baton.shared.layers.decoder import Decoder, MtpLayer
from baton.shared.models.builder import BuildLayer, LayerBuilder
from baton.shared.models.families import (
    deepseek,
    deepseek_v4,
    gemma4,
    glm,
    gpt_oss,
    granite,
    llama,
    minimax,
    mistral,
    qwen,
    qwen3_5,
)


@dataclass(frozen=True)
class Family:
    """How to build a model, its MTP layer if the checkpoint has one, and its assistant, which is
    given the model and its `layer_types`."""

    build: Callable[[LayerBuilder], Decoder]
    mtp: Callable[[LayerBuilder], MtpLayer | None] = lambda builder: None
    assistant: Callable[[LayerBuilder, Decoder, list[str]], Assistant] | None = None


def _with_mtp(build: Callable[[LayerBuilder], Decoder], layer: BuildLayer) -> Family:
    """Returns a family whose MTP layer is stored as DeepSeek's is."""
    return Family(build, lambda builder: builder.mtp(layer))


_V2 = _with_mtp(deepseek.v2, deepseek.v2_layer)
_V3 = _with_mtp(deepseek.v3, deepseek.v3_layer)
_GEMMA4 = Family(gemma4.decoder, assistant=gemma4.assistant)
_QWEN3_5 = Family(qwen3_5.decoder, qwen3_5.mtp)
FAMILIES = {  # by model_type
    "deepseek_v2": _V2,
    "deepseek_v3": _V3,
    "deepseek_v32": _with_mtp(deepseek.v32, deepseek.v32_layer),
    "deepseek_v4": Family(deepseek_v4.decoder, deepseek_v4.mtp),
    "deepseekv2": _V2,  # in msModelSlim's older exports of V3 and R1
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": _with_mtp(glm.glm4_moe, glm.glm4_moe_layer),
    "glm4_moe_lite": _with_mtp(glm.glm4_moe_lite, glm.glm4_moe_lite_layer),
    "glm_moe_dsa": _with_mtp(glm.glm5, glm.glm5_layer),
    "gpt_oss": Family(gpt_oss.decoder),
    "granite": Family(granite.granite),
    "granitemoe": Family(granite.granitemoe),
    "kimi_k2": _V3,
    "llama": Family(llama.llama),
    "minimax_m2": Family(minimax.minimax_m2),
    "mistral": Family(mistral.mistral),
    "mixtral": Family(mistral.mixtral),
    "qwen2": Family(qwen.qwen2),
    "qwen3": Family(qwen.qwen3),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Family(qwen.qwen3_moe),
    "qwen3_next": _QWEN3_5,
}
