"""What the readers of all formats share."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.lazy_tensor import LazyTensor

log = logging.getLogger(__name__)

# Returns a tensor with a row for each of the given outputs of a layer, and reads no others.
Rows = Callable[[slice], Tensor]

# Tensors with which some quantisers transform a layer's input or correct its output.
_TRANSFORMS = "pre_quant_scale", "svdquant_lora_a", "input_rotation", "lora_A.weight"


class Scheme(Protocol):
    """Finds a linear layer's weight in a checkpoint of one quantisation format."""

    def __call__(
        self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int
    ) -> LazyTensor: ...


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's scheme, with what else its settings say."""

    scheme: Scheme
    names: tuple[str, ...] = ()  # the values of --quantization that mean it, the usual one first
    activations: bool = False  # whether the settings quantise activations too
    kv_cache: bool = False  # whether they quantise the KV cache

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        for name in _TRANSFORMS if self.names else ():
            if f"{layer}.{name}" in checkpoint:
                raise SetupError(f"The tensor {layer}.{name} is not supported.")
        return self.scheme(checkpoint, layer, outputs, inputs)

    def log_unused_settings(self) -> None:
        if unused := ["activations"] * self.activations + ["the KV cache"] * self.kv_cache:
            log.info(
                "The checkpoint's quantisation of %s is not applied. Activations get their scales "
                "at run time, and the KV cache has the type of --kv-cache-dtype or --dtype.",
                " and ".join(unused),
            )


def unquantized(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
    if f"{layer}.bias" in checkpoint:
        raise SetupError(f"The tensor {layer}.bias is not supported.")
    if f"{layer}.weight" not in checkpoint:
        for name in (f"{layer}.qweight", f"{layer}.weight_packed"):
            if name in checkpoint:
                raise SetupError(
                    f"The tensor {name} is quantised in a way that the quantization_config of "
                    "config.json does not describe."
                )
    return checkpoint.tensor(f"{layer}.weight", outputs, inputs)


def weight_type(checkpoint: Checkpoint, layer: str) -> str | None:
    """Returns the type of a layer's `weight`, if it has a tensor of that name."""
    return checkpoint.dtype(f"{layer}.weight") if f"{layer}.weight" in checkpoint else None


def column(checkpoint: Checkpoint, name: str, outputs: int, optional: bool = False) -> Rows:
    """Returns a reader of a column that has a value for each output. The checkpoint may store one
    value for all."""
    if optional and name not in checkpoint:
        return lambda rows: torch.zeros(rows.stop - rows.start, 1)
    shape = checkpoint.shape(name)
    shape = shape if math.prod(shape) in (1, outputs) else (outputs, 1)
    source = checkpoint.tensor(name, *shape, dtypes=None)
    return lambda rows: source.read().reshape(-1, 1).expand(outputs, 1)[rows]


def refusing_bias(checkpoint: Checkpoint, layer: str, outputs: int, read: Rows) -> Rows:
    """Adds a check to a reader. AutoGPTQ gives a bias of zeros to layers that have none."""
    if f"{layer}.bias" not in checkpoint:
        return read
    bias = checkpoint.tensor(f"{layer}.bias", outputs)

    def checked(rows: slice) -> Tensor:
        if bias.read()[rows].any():
            raise SetupError(f"The tensor {bias.name} is not zero. Biases are not supported.")
        return read(rows)

    return checked


def layer_names(checkpoint: Checkpoint, layer: str, tensor: str) -> tuple[str, str]:
    """Returns the names by which settings may know a layer that has this tensor: the one in the
    weight file, and the one in transformers."""
    return checkpoint.index.tensors[f"{layer}.{tensor}"].name.removesuffix(f".{tensor}"), layer


def layer_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SetupError(
            f"The quantisation's pattern {pattern!r} is no regular expression: {error}."
        ) from None
