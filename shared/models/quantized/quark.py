"""MXFP4 and FP8 from AMD's Quark."""

from dataclasses import dataclass

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized import fp4
from baton.shared.models.quantized.fp8 import Fp8, block_size
from baton.shared.models.quantized.scheme import Quantization, weight_type


def describe(settings: ModelConfig) -> Quantization:
    settings.section("export").require("weight_format", "real_quantized")
    parts = [settings.section("global_quant_config")]
    for special in map(settings.section, ("layer_quant_config", "layer_type_quant_config")):
        parts += map(special.section, special)
    weights = [part.section("weight") for part in parts if "weight" in part]
    mxfp4, blocks = False, set()
    for each in weights:
        match each.text("dtype"), each.text("qscheme"):
            case "fp4", "per_group":
                each.require("group_size", fp4.MX_GROUP)
                each.require("scale_format", "e8m0")
                mxfp4 = True
            case "fp8_e4m3", "per_tensor":
                pass
            case "fp8_e4m3", "per_channel":
                each.require("ch_axis", 0)
            case "fp8_e4m3", "per_block":
                blocks.add(block_size(each, "block_size"))
            case dtype, grouping:
                raise SetupError(
                    f"Quark's {dtype} {grouping} is not supported. MXFP4 and fp8_e4m3 are."
                )
    if len(blocks) > 1:
        raise SetupError("Quark's FP8 is not supported with more than one block_size.")
    return Quantization(
        _Quark(blocks.pop() if blocks else None),
        ("quark", *["mxfp4"] * mxfp4),
        activations=any("input_tensors" in part for part in parts),
        kv_cache=bool(settings.section("export").texts("kv_cache_group")),
    )


@dataclass(frozen=True)
class _Quark:
    """A layer's tensors tell the supported formats apart, and show whether it was excluded."""

    block: tuple[int, int] | None

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        if weight_type(checkpoint, layer) == "U8":
            return fp4.mxfp4(checkpoint, layer, outputs, inputs)
        scales = f"{layer}.weight_scale"
        by_row = scales in checkpoint and len(checkpoint.shape(scales)) < 2
        return Fp8(None if by_row else self.block)(checkpoint, layer, outputs, inputs)
