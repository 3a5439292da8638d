"""W8A8 from Ascend's msModelSlim."""

from collections.abc import Mapping

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized.int8 import dynamic_int8, int8_matrix
from baton.shared.models.quantized.scheme import Quantization, column


def describe(labels: Mapping[str, object]) -> Quantization:
    for name, label in labels.items():
        if name.endswith(".weight") and label not in ("FLOAT", "W8A8", "W8A8_DYNAMIC"):
            raise SetupError(f"{name} has the unsupported quantisation {label}.")
    return Quantization(_scheme, ("ascend",), activations="W8A8" in labels.values())


def _scheme(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    """A layer with a static input scale is converted to the dynamic form."""
    if f"{layer}.deq_scale" not in checkpoint:
        return dynamic_int8(checkpoint, layer, outputs, inputs)
    values = checkpoint.tensor(f"{layer}.weight", outputs, inputs, dtypes=("I8",))
    product, quant_bias, input_scale, input_offset = (
        column(checkpoint, f"{layer}.{name}", outputs)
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

    return int8_matrix(
        values, lambda rows: both_scales(rows).float() / input_scale(rows).float(), bias
    )
