"""FP8 weights. CPUs have no FP8 arithmetic, so they are dequantised and then packed as int8."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor, computed_by_rows
from baton.shared.models.quantized import fp4
from baton.shared.models.quantized.scheme import (
    Quantization,
    Rows,
    column,
    refusing_bias,
    unquantized,
    weight_type,
)

_SCALE_TYPES = "F64", "F32", "BF16", "F16", "F8_E8M0", "U8"  # A byte is an exponent.


def describe(settings: ModelConfig) -> Quantization:
    if settings.text("fmt", default="e4m3") != "float8_e4m3fn":  # another name for it
        settings.require("fmt", "e4m3")
    return Quantization(
        Fp8(block_size(settings, "weight_block_size") if "weight_block_size" in settings else None),
        (settings.text("quant_method").lower(),),
        activations=True,
        kv_cache="kv_cache_scheme" in settings,
    )


def block_size(settings: ModelConfig, key: str) -> tuple[int, int]:
    block = settings.integers(key)
    if len(block) != 2 or 0 in block:
        raise SetupError(f"The quantisation's {key} must be two sizes above 0, not {block}.")
    return block[0], block[1]


@dataclass(frozen=True)
class Fp8:
    """FP8 e4m3 with a scale for each `block` of outputs and inputs. Without a block, each output
    has a scale or the whole matrix has one."""

    block: tuple[int, int] | None = None

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        if weight_type(checkpoint, layer) in fp4.PAIRS and ".experts." in layer:  # DeepSeek-V4's
            return fp4.mxfp4(checkpoint, layer, outputs, inputs, scales="weight_scale_inv")
        if weight_type(checkpoint, layer) != "F8_E4M3":
            return unquantized(checkpoint, layer, outputs, inputs)
        values = checkpoint.tensor(f"{layer}.weight", outputs, inputs, dtypes=("F8_E4M3",))
        name = f"{layer}.weight_scale"
        if name not in checkpoint and (self.block or f"{name}_inv" in checkpoint):
            name += "_inv"  # Despite that name, the scale multiplies.
        checkpoint.tensor(name, *checkpoint.shape(name), dtypes=_SCALE_TYPES)
        if self.block:
            scales = _block_scales(checkpoint, name, outputs, inputs, self.block)
        else:
            scales = _row_scales(checkpoint, name, outputs)

        def read(rows: slice) -> Tensor:
            return values.read()[rows].float() * scales(rows)

        checked = refusing_bias(checkpoint, layer, outputs, read)
        return computed_by_rows(values.name, values.shape, checked)


def _row_scales(checkpoint: Checkpoint, name: str, outputs: int) -> Rows:
    shape = checkpoint.shape(name)
    if math.prod(shape) != 1 and shape not in ((outputs,), (outputs, 1)):
        raise SetupError(
            f"The tensor {name} has shape {list(shape)}, which is neither one scale nor one for "
            "each output. Scales for blocks need their size, such as a weight_block_size."
        )
    scales = column(checkpoint, name, outputs)
    return lambda rows: _as_floats(scales(rows))


def _block_scales(
    checkpoint: Checkpoint, name: str, outputs: int, inputs: int, block: tuple[int, int]
) -> Rows:
    """The blocks at the edges are partial. ModelOpt follows each dimension with one of size 1."""
    down, across = math.ceil(outputs / block[0]), math.ceil(inputs / block[1])
    shape = (down, 1, across, 1) if len(checkpoint.shape(name)) == 4 else (down, across)
    scales = checkpoint.tensor(name, *shape, dtypes=None)

    def read(rows: slice) -> Tensor:
        first, blocks = rows.start // block[0], torch.arange(rows.start, rows.stop) // block[0]
        own = _as_floats(scales.read()[first : math.ceil(rows.stop / block[0])].flatten(1))
        return own[blocks - first].repeat_interleave(block[1], 1)[:, :inputs]

    return read


def _as_floats(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
