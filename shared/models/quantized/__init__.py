"""The formats in which safetensors checkpoints store linear layers, with a module for each."""

from collections.abc import Callable, Sequence
from pathlib import Path

from baton.shared.errors import SetupError
from baton.shared.models.config import ModelConfig
from baton.shared.models.model_folder import ascend_descriptions, quantization_files, read_json
from baton.shared.models.quantized import (
    ascend,
    awq,
    compressed_tensors,
    fp4,
    fp8,
    gptq,
    modelopt,
    quark,
)
from baton.shared.models.quantized.scheme import Quantization, Scheme, unquantized
from baton.shared.options import CHECKPOINT_FORMATS

__all__ = ["Quantization", "Scheme", "check_format", "scheme_of"]

# For each quant_method, the function that reads its settings.
_METHODS: dict[str, Callable[[ModelConfig], Quantization]] = {
    "awq": awq.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fbgemm_fp8": fp8.describe,
    "fp8": fp8.describe,
    "gptq": gptq.describe,
    "modelopt": modelopt.describe,
    "mxfp4": fp4.describe,
    "quark": quark.describe,
}


def scheme_of(config: ModelConfig, folder: Path) -> Quantization:
    """Returns the scheme for a checkpoint, or refuses a format that is not supported."""
    if descriptions := ascend_descriptions(folder):
        return ascend.describe(read_json(descriptions[0]))
    if "quantization_config" in config or "compression_config" in config:
        settings = config.section("quantization_config", "compression_config")
    elif files := quantization_files(folder):
        settings = ModelConfig(read_json(files[0]), files[0].name)
    else:
        return Quantization(unquantized)
    if "quantization" in config and "bits" in settings and "quant_method" not in settings:
        raise SetupError(
            "The checkpoint is quantised for MLX, which is not supported. Use the model that it "
            "was made from with -q w4a8, or a GGUF file of it."
        )
    method = settings.text("quant_method", default=_implied_method(settings)).lower()
    if method not in _METHODS:
        raise SetupError(
            f"The quantisation {method} is not supported. These are: {', '.join(_METHODS)}, and "
            "W8A8 from msModelSlim."
        )
    return _METHODS[method](settings)


def check_format(quantization: str | None, names: Sequence[str]) -> None:
    """Refuses a --quantization that names a format but is none of a checkpoint's `names`."""
    if quantization not in CHECKPOINT_FORMATS or quantization in names:
        return
    problem = f"--quantization {quantization} names a checkpoint's format, but this checkpoint"
    if names:
        raise SetupError(f"{problem} has the format {names[0]}. Leave the flag out.")
    raise SetupError(f"{problem} is not quantised. Use w8a8 or w4a8 to quantise it at load.")


def _implied_method(settings: ModelConfig) -> str | None:
    """A quantiser's own file names no quant_method, but its keys give it away."""
    if "quantization" in settings or "quant_algo" in settings:
        return "modelopt"
    if "w_bit" in settings or "zero_point" in settings:
        return "awq"
    return "gptq" if "bits" in settings else None
