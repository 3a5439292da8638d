"""MXFP4 and NVFP4. Every publisher stores two E2M1 codes in a byte, the first in its low half."""

import torch

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor, stored_as
from baton.shared.models.quantized.bits import unpacked
from baton.shared.models.quantized.integers import whole_row
from baton.shared.models.quantized.scheme import (
    Quantization,
    Rows,
    column,
    refusing_bias,
    unquantized,
    weight_type,
)
from baton.shared.ops.encodings.base import Parts
from baton.shared.ops.encodings.codes import Codes, Factor, Table

MX_GROUP, NV_GROUP = 32, 16
PAIRS = "U8", "I8"  # the types of a tensor that has two codes in each byte


def describe(settings: ModelConfig) -> Quantization:
    """transformers' quant_method mxfp4, in which gpt-oss has its experts."""
    return Quantization(_mxfp4_or_floats, ("mxfp4", "gpt_oss_mxfp4"))


def _mxfp4_or_floats(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    read = mxfp4 if weight_type(checkpoint, layer) in PAIRS else unquantized
    return read(checkpoint, layer, outputs, inputs)


def mxfp4(
    checkpoint: Checkpoint,
    layer: str,
    outputs: int,
    inputs: int,
    values: str = "weight",
    scales: str = "weight_scale",
) -> LazyTensor:
    """Reads codes with a power of two for each 32 of them."""
    name, codes = _codes(checkpoint, layer, values, outputs, inputs, MX_GROUP)
    exponents = checkpoint.tensor(
        f"{layer}.{scales}", outputs, inputs // MX_GROUP, dtypes=("U8", "F8_E8M0")
    )
    scale = Factor(torch.float8_e8m0fnu, MX_GROUP)
    return stored_as(
        name,
        (outputs, inputs),
        Codes(4, MX_GROUP, (scale,), table=Table.E2M1),
        lambda rows: (codes(rows), exponents.read()[rows].view(scale.dtype)),
    )


def nvfp4(
    checkpoint: Checkpoint,
    layer: str,
    outputs: int,
    inputs: int,
    values: str,
    tensor_scale: str,
    divisor: bool,
) -> LazyTensor:
    """Reads codes with an FP8 scale for each 16 of them. `tensor_scale` names a second factor for
    the whole matrix, or else its `divisor`. Each row gets a copy, so matrices can be joined."""
    name, codes = _codes(checkpoint, layer, values, outputs, inputs, NV_GROUP)
    scales = checkpoint.tensor(
        f"{layer}.weight_scale", outputs, inputs // NV_GROUP, dtypes=("F8_E4M3",)
    )
    second = column(checkpoint, f"{layer}.{tensor_scale}", outputs)
    factors = (
        Factor(torch.float8_e4m3fn, NV_GROUP),
        Factor(torch.float32, whole_row(inputs), divisor),
    )

    def read(rows: slice) -> Parts:
        return codes(rows), scales.read()[rows], second(rows).float().contiguous()

    return stored_as(name, (outputs, inputs), Codes(4, NV_GROUP, factors, table=Table.E2M1), read)


def _codes(
    checkpoint: Checkpoint, layer: str, values: str, outputs: int, inputs: int, group: int
) -> tuple[str, Rows]:
    """Returns the name of the codes' tensor in its file, and their reader."""
    if inputs % group:
        raise SetupError(f"{layer}.{values} has width {inputs}, no multiple of {group}.")
    pairs = checkpoint.tensor(f"{layer}.{values}", outputs, inputs // 2, dtypes=PAIRS)
    return pairs.name, refusing_bias(
        checkpoint, layer, outputs, lambda rows: unpacked(pairs.read()[rows].view(torch.uint8), 4)
    )
