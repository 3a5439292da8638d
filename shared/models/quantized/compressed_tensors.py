"""compressed-tensors, which llm-compressor writes. Each of its `config_groups` has a scheme."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized import fp4
from baton.shared.models.quantized.bits import unpacked, word_count, words_around
from baton.shared.models.quantized.fp8 import Fp8, block_size
from baton.shared.models.quantized.int8 import dynamic_int8
from baton.shared.models.quantized.integers import Integers, scale_type
from baton.shared.models.quantized.scheme import (
    Quantization,
    Rows,
    Scheme,
    column,
    layer_names,
    layer_pattern,
    refusing_bias,
    unquantized,
    weight_type,
)

_FORMATS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_MXFP4 = partial(fp4.mxfp4, values="weight_packed")
_NVFP4 = partial(
    fp4.nvfp4, values="weight_packed", tensor_scale="weight_global_scale", divisor=True
)


def describe(settings: ModelConfig) -> Quantization:
    for key in ("transform_config", "moe_sparsity_config"):
        if list(settings.section(key)):
            raise SetupError(f"compressed-tensors with a {key} is not supported.")
    # Sparse weights that are stored densely need nothing special.
    settings.section("sparsity_config").require("format", "dense")
    groups, activations = settings.section("config_groups"), False
    targets: dict[str, Scheme] = {}
    for group in map(groups.section, groups):
        activations |= "input_activations" in group or "output_activations" in group
        if "weights" in group:
            _check_format(group.text("format", default=settings.text("format", default="")))
            scheme = _scheme(group.section("weights"))
            targets |= dict.fromkeys(group.texts("targets") or ["Linear"], scheme)
    if "Embedding" in targets:
        raise SetupError("compressed-tensors with a quantised Embedding is not supported.")
    names = ("compressed-tensors", *["mxfp4"] * (_MXFP4 in targets.values()))
    return Quantization(_Targets(targets), names, activations, "kv_cache_scheme" in settings)


def _check_format(name: str) -> None:
    if name and name not in _FORMATS:
        raise SetupError(
            f"compressed-tensors' format {name} is not supported for quantised weights. These "
            f"are: {', '.join(_FORMATS)}."
        )


def _scheme(weights: ModelConfig) -> Scheme:
    kind, bits = weights.text("type", default="int").lower(), weights.integer("num_bits", default=8)
    size = weights.integer("group_size", default=-1, minimum=-1)
    strategy = weights.text("strategy", default="group" if size > 0 else "channel").lower()
    symmetric = weights.flag("symmetric", default=True)
    weights.require("dynamic", False)
    match kind, strategy:
        case "int", "tensor" | "channel" if bits <= 8:
            return _Integers(Integers(bits, -1), symmetric)
        case "int", "group" if bits <= 8:
            return _Integers(
                Integers(bits, weights.integer("group_size")), symmetric, _reorders(weights)
            )
        case "float", "tensor" | "channel" if symmetric and bits == 8:
            return Fp8()
        case "float", "group" if symmetric and bits == 8:
            return Fp8((1, weights.integer("group_size")))
        case "float", "block" if symmetric and bits == 8:
            return Fp8(block_size(weights, "block_structure"))
        case "float", "group" if symmetric and (bits, size) == (4, fp4.MX_GROUP):
            return _MXFP4
        case "float", "tensor_group" if symmetric and (bits, size) == (4, fp4.NV_GROUP):
            return _NVFP4
    raise SetupError(
        f"compressed-tensors' weights with type {kind}, num_bits {bits}, strategy {strategy}, "
        f"group_size {size} and symmetric {str(symmetric).lower()} are not supported."
    )


def _reorders(weights: ModelConfig) -> bool:
    """Whether act-order made the groups, and not only the order in which they were rounded."""
    try:
        return weights.flag("actorder")
    except SetupError:  # It is a flag in older checkpoints, and a name in newer ones.
        return weights.text("actorder").lower() in ("group", "dynamic")


class _Targets:
    """Gives a layer the scheme of the target that is its name, or else of the first pattern in
    alphabetical order that matches it, or else of its class.

    A layer's tensors show whether it was left in floating point, so `ignore` need not be read.
    """

    def __init__(self, schemes: Mapping[str, Scheme]) -> None:
        self._schemes = schemes
        self._patterns = [
            (layer_pattern(target.removeprefix("re:")), schemes[target])
            for target in sorted(schemes)
            if target.startswith("re:")
        ]
        distinct = set(schemes.values())
        self._otherwise = distinct.pop() if len(distinct) == 1 else schemes.get("Linear")

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        packed = f"{layer}.weight_packed" in checkpoint
        if not packed and weight_type(checkpoint, layer) not in ("I8", "F8_E4M3"):
            return unquantized(checkpoint, layer, outputs, inputs)
        names = layer_names(checkpoint, layer, "weight_packed" if packed else "weight")
        named = [self._schemes[name] for name in names if name in self._schemes]
        named += [own for name in names for pattern, own in self._patterns if pattern.match(name)]
        if not (scheme := named[0] if named else self._otherwise):
            raise SetupError(f"{names[0]} is quantised, but none of the config_groups targets it.")
        return scheme(checkpoint, layer, outputs, inputs)


@dataclass(frozen=True)
class _Integers:
    """Signed integers. They are int8 in `weight`, or are raised by half their range and packed
    along the inputs in `weight_packed`. Every tensor has a row for each output."""

    integers: Integers
    symmetric: bool
    reordered: bool = False

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        bits, groups = self.integers.bits, self.integers.groups(inputs)
        if f"{layer}.weight_packed" in checkpoint:
            shape = outputs, word_count(inputs, bits)
            values = checkpoint.tensor(f"{layer}.weight_packed", *shape, dtypes=("I32",))
        elif self.symmetric and self.integers == Integers(8, -1):
            return dynamic_int8(checkpoint, layer, outputs, inputs)
        else:
            shape = outputs, inputs
            values = checkpoint.tensor(f"{layer}.weight", *shape, dtypes=("I8",))

        def codes(rows: slice) -> Tensor:
            own = values.read()[rows]
            if own.dtype == torch.int8:
                return self._unsigned(values.name, own)
            return unpacked(own, bits)[:, :inputs]

        zeros, index = f"{layer}.weight_zero_point", f"{layer}.weight_g_idx"
        symmetric = self.symmetric and zeros not in checkpoint
        reordered = self.reordered or index in checkpoint
        return self.integers.matrix(
            values.name,
            (outputs, inputs),
            refusing_bias(checkpoint, layer, outputs, codes),
            _for_each_group(checkpoint, f"{layer}.weight_scale", outputs, groups),
            scale_type(checkpoint, f"{layer}.weight_scale"),
            None if symmetric else self._zero_points(checkpoint, zeros, outputs, groups),
            self._order(checkpoint, index, inputs) if reordered else None,
        )

    def _zero_points(self, checkpoint: Checkpoint, name: str, outputs: int, groups: int) -> Rows:
        """They are int8, or are packed along the outputs."""
        if checkpoint.dtype(name) == "I8":
            signed = _for_each_group(checkpoint, name, outputs, groups)
            return lambda rows: self._unsigned(name, signed(rows))
        bits = self.integers.bits
        words = checkpoint.tensor(name, word_count(outputs, bits), groups, dtypes=("I32",))

        def read(rows: slice) -> Tensor:
            around, own = words_around(rows, bits)
            return unpacked(words.read()[around].T, bits)[:, own].T

        return read

    def _order(self, checkpoint: Checkpoint, name: str, inputs: int) -> LazyTensor:
        """An index that was never filled in holds -1, and leaves the inputs in their order."""
        index = checkpoint.tensor(name, inputs, dtypes=("I32", "I64"))

        def read() -> Tensor:
            groups = index.read()
            return self.integers.group_of_each(inputs) if (groups == -1).all() else groups

        return self.integers.order(LazyTensor(index.name, index.shape, read))

    def _unsigned(self, name: str, signed: Tensor) -> Tensor:
        codes = signed.view(torch.uint8) + self.integers.middle
        if int(codes.max()) >> self.integers.bits:
            raise SetupError(f"The tensor {name} has values of over {self.integers.bits} bits.")
        return codes


def _for_each_group(checkpoint: Checkpoint, name: str, outputs: int, groups: int) -> Rows:
    if groups == 1:
        return column(checkpoint, name, outputs)
    source = checkpoint.tensor(name, outputs, groups, dtypes=None)
    return lambda rows: source.read()[rows]
