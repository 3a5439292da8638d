"""FP8, NVFP4 and MXFP4 from NVIDIA's Model Optimizer."""

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized import fp4
from baton.shared.models.quantized.fp8 import Fp8
from baton.shared.models.quantized.scheme import Quantization, unquantized, weight_type

# The supported values of quant_algo, each with the further values of --quantization that mean it.
_ALGORITHMS = {
    "FP8": (),
    "FP8_PER_CHANNEL_PER_TOKEN": (),
    "FP8_PB_WO": (),
    "MXFP8": ("modelopt_mxfp8",),
    "NVFP4": ("modelopt_fp4",),
    "W4A16_NVFP4": ("modelopt_fp4",),
    "MXFP4": ("mxfp4",),
    "W4A16_MXFP4": ("mxfp4",),
    "W4A8_MXFP4_FP8": ("mxfp4",),
}
_BLOCK = 128  # the height and width of FP8_PB_WO's blocks


def describe(settings: ModelConfig) -> Quantization:
    """hf_quant_config.json has a section for the settings that config.json has at the top."""
    settings = settings.section("quantization") if "quantization" in settings else settings
    names, parts = ["modelopt"], [settings]
    kv_cache = "kv_cache_quant_algo" in settings or "kv_cache_scheme" in settings
    if kv_cache and "quant_algo" not in settings and "config_groups" not in settings:
        return Quantization(unquantized, tuple(names), kv_cache=True)
    if settings.text("quant_algo").upper() == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        names, parts = [*names, "modelopt_mixed"], list(map(layers.section, layers))
    algorithms = sorted({_algorithm(part) for part in parts})
    names += [name for algorithm in algorithms for name in _ALGORITHMS[algorithm]]
    activations = any(not each.startswith("W4A16") and each != "FP8_PB_WO" for each in algorithms)
    return Quantization(_scheme, tuple(names), activations, kv_cache)


def _algorithm(settings: ModelConfig) -> str:
    if (algorithm := settings.text("quant_algo").upper()) not in _ALGORITHMS:
        raise SetupError(
            f"ModelOpt's quant_algo {algorithm} is not supported. These are: "
            f"{', '.join(_ALGORITHMS)}."
        )
    if algorithm == "FP8_PB_WO":
        settings.require("group_size", _BLOCK)
    return algorithm


def _scheme(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    """A layer's tensors tell the supported algorithms apart, and show whether it was excluded."""
    place, scales = (checkpoint, layer, outputs, inputs), f"{layer}.weight_scale"
    if (values := weight_type(checkpoint, layer)) not in ("U8", "F8_E4M3"):
        return unquantized(*place)
    exponents = checkpoint.dtype(scales) in ("U8", "F8_E8M0")
    if values == "U8" and exponents:
        return fp4.mxfp4(*place)
    if values == "U8":
        return fp4.nvfp4(*place, values="weight", tensor_scale="weight_scale_2", divisor=False)
    if exponents:
        return Fp8((1, fp4.MX_GROUP))(*place)
    return Fp8((_BLOCK, _BLOCK) if len(checkpoint.shape(scales)) == 4 else None)(*place)
