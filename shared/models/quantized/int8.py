"""Symmetric int8 weights with a scale for each output, which the int8 kernels take as they are."""

from dataclasses import replace

from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.lazy_tensor import LazyTensor, computed_by_rows, stored_as
from baton.shared.models.quantized.scheme import Rows, column, unquantized, weight_type
from baton.shared.ops.encodings.int8 import Int8


def int8_matrix(values: LazyTensor, scales: Rows, bias: Rows) -> LazyTensor:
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


def dynamic_int8(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    """Activations get a scale for each token at run time, so a static `input_scale` goes unused."""
    if weight_type(checkpoint, layer) != "I8":
        return unquantized(checkpoint, layer, outputs, inputs)
    values = checkpoint.tensor(f"{layer}.weight", outputs, inputs, dtypes=("I8",))
    scales = column(checkpoint, f"{layer}.weight_scale", outputs)
    bias = column(checkpoint, f"{layer}.bias", outputs, optional=True)
    offset = column(checkpoint, f"{layer}.weight_offset", outputs, optional=True)

    def symmetric_scales(rows: slice) -> Tensor:
        if offset(rows).any():
            raise SetupError(f"{layer}.weight_offset is not zero. Weights must be symmetric.")
        return scales(rows)

    return int8_matrix(values, symmetric_scales, bias)
