"""The formats in which checkpoints store linear layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.hub import ascend_descriptions, read_json
from baton.shared.models.lazy_tensor import LazyTensor, computed_by_rows, stored_as
from baton.shared.ops.encodings.int8 import Int8


class Scheme(Protocol):
    """Finds a linear layer's weight in a checkpoint of one quantisation format."""

    def __call__(
        self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int
    ) -> LazyTensor: ...


def scheme_of(config: ModelConfig, folder: Path) -> Scheme:
    """Returns the scheme for a checkpoint, or refuses a format that is not supported."""
    if descriptions := ascend_descriptions(folder):
        for name, label in read_json(descriptions[0]).items():
            if name.endswith(".weight") and label not in ("FLOAT", "W8A8", "W8A8_DYNAMIC"):
                raise SetupError(f"{name} has the unsupported quantisation {label}.")
        return _ascend
    if "quantization_config" not in config:
        return _unquantized
    settings = config.section("quantization_config")
    match settings.text("quant_method"):
        case "fp8":
            settings.require("fmt", "e4m3")
            block = settings.integers("weight_block_size")
            if len(block) != 2 or 0 in block:
                raise SetupError("config.json: FP8 is supported with a weight_block_size only.")
            return _Fp8Blocks(*block)
        case "compressed-tensors":
            _check_compressed_tensors(settings)
            return _dynamic_int8
        case method:
            raise SetupError(
                f"The quantisation {method} is not supported. These are: fp8 in blocks, and W8A8 "
                "from compressed-tensors or msModelSlim."
            )


def _unquantized(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    if f"{layer}.bias" in checkpoint:
        raise SetupError(f"The tensor {layer}.bias is not supported.")
    return checkpoint.tensor(f"{layer}.weight", outputs, inputs)


@dataclass(frozen=True)
class _Fp8Blocks:
    """FP8 weights with a scale for each block. CPUs have no FP8 arithmetic, so they are dequantised
    and then packed as int8."""

    rows: int
    columns: int

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        if checkpoint.dtype(f"{layer}.weight") != "F8_E4M3":
            return _unquantized(checkpoint, layer, outputs, inputs)
        values = checkpoint.tensor(f"{layer}.weight", outputs, inputs, dtypes=("F8_E4M3",))
        blocks = math.ceil(outputs / self.rows), math.ceil(inputs / self.columns)
        scales = checkpoint.tensor(f"{layer}.weight_scale_inv", *blocks)

        def read(rows: slice) -> Tensor:
            """Despite its name, the scale multiplies. The blocks at the edges are partial."""
            by_row = scales.read()[torch.arange(rows.start, rows.stop) // self.rows].float()
            by_value = by_row.repeat_interleave(self.columns, 1)[:, :inputs]
            return values.read()[rows].float() * by_value

        return computed_by_rows(values.name, values.shape, read)


def _int8(
    values: LazyTensor, scales: Callable[[slice], Tensor], bias: Callable[[slice], Tensor]
) -> LazyTensor:
    """Returns a matrix of int8 values with a scale and a bias for each row."""
    outputs, inputs = values.shape
    matrix = stored_as(
        values.name,
        (outputs, inputs),
        Int8(inputs, rotated=False),
        lambda rows: (values.read()[rows], scales(rows).float()),
    )
    return replace(
        matrix, bias=computed_by_rows(values.name, (outputs, 1), lambda rows: bias(rows).float())
    )


def _column(
    checkpoint: Checkpoint, name: str, outputs: int, optional: bool = False
) -> Callable[[slice], Tensor]:
    """Returns a reader of some rows of a column that has a value for each output. The checkpoint
    may store one value for all."""
    if optional and name not in checkpoint:
        return lambda rows: torch.zeros(rows.stop - rows.start, 1)
    shape = checkpoint.shape(name)
    shape = shape if math.prod(shape) in (1, outputs) else (outputs, 1)
    source = checkpoint.tensor(name, *shape, dtypes=None)
    return lambda rows: source.read().reshape(-1, 1).expand(outputs, 1)[rows]


def _check_compressed_tensors(settings: ModelConfig) -> None:
    settings.require("format", "int-quantized")
    settings.require("kv_cache_scheme", None)
    groups = settings.section("config_groups")
    for name in groups:
        weights = groups.section(name).section("weights")
        for key, supported in (("num_bits", 8), ("type", "int"), ("symmetric", True)):
            weights.require(key, supported)
        if weights.text("strategy", default="channel") != "tensor":
            weights.require("strategy", "channel")


def _dynamic_int8(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    """int8 weights with a scale for each output. Activations get a scale for each token at run
    time, so a static `input_scale` goes unused."""
    if checkpoint.dtype(f"{layer}.weight") != "I8":
        return _unquantized(checkpoint, layer, outputs, inputs)
    values = checkpoint.tensor(f"{layer}.weight", outputs, inputs, dtypes=("I8",))
    scales = _column(checkpoint, f"{layer}.weight_scale", outputs)
    bias = _column(checkpoint, f"{layer}.bias", outputs, optional=True)
    offset = _column(checkpoint, f"{layer}.weight_offset", outputs, optional=True)

    def symmetric_scales(rows: slice) -> Tensor:
        if offset(rows).any():
            raise SetupError(f"{layer}.weight_offset is not zero. Weights must be symmetric.")
        return scales(rows)

    return _int8(values, symmetric_scales, bias)


def _ascend(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    """msModelSlim's W8A8. A layer with a static input scale is converted to the dynamic form."""
    if f"{layer}.deq_scale" not in checkpoint:
        return _dynamic_int8(checkpoint, layer, outputs, inputs)
    values = checkpoint.tensor(f"{layer}.weight", outputs, inputs, dtypes=("I8",))
    product, quant_bias, input_scale, input_offset = (
        _column(checkpoint, f"{layer}.{name}", outputs)
        for name in ("deq_scale", "quant_bias", "input_scale", "input_offset")
    )

    def both_scales(rows: slice) -> Tensor:
        """`deq_scale` is the weights' scale times the input's, perhaps as the bits of an fp32."""
        scale = product(rows)
        return scale.to(torch.int32).view(torch.float32) if scale.dtype == torch.int64 else scale

    def bias(rows: slice) -> Tensor:
        """`quant_bias` also cancels the input's offset, which the dynamic form does not have."""
        sums = values.read()[rows].sum(1, keepdim=True)
        return (quant_bias(rows) + input_offset(rows).double() * sums) * both_scales(rows)

    return _int8(values, lambda rows: both_scales(rows).float() / input_scale(rows).float(), bias)
