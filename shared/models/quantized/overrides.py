"""GPTQModel's `dynamic` setting, which gives some layers of GPTQ or AWQ settings of their own."""

from collections.abc import Callable

from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized.scheme import Scheme, layer_names, layer_pattern, unquantized


def with_overrides(
    settings: ModelConfig, scheme_for: Callable[[ModelConfig, ModelConfig], Scheme]
) -> Scheme:
    """Returns a scheme in which the first pattern that matches a layer decides its settings.
    `scheme_for` gets the general settings and then those that override them.

    A layer without a `qweight` was left in floating point, so the lists of such layers, and the
    patterns that begin with `-:`, need not be read.
    """
    # Both of these need more than a product with the weights at run time.
    settings.require("rotation", None)
    if list(settings.section("adapter")):
        settings.require("adapter", None)
    general, dynamic = scheme_for(settings, settings), settings.section("dynamic")
    special = [
        (layer_pattern(key.removeprefix("+:")), scheme_for(settings, dynamic.section(key)))
        for key in dynamic
        if not key.startswith("-:")
    ]

    def scheme(checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        if f"{layer}.qweight" not in checkpoint:
            return unquantized(checkpoint, layer, outputs, inputs)
        names = layer_names(checkpoint, layer, "qweight")
        matching = (own for name in names for pattern, own in special if pattern.match(name))
        return next(matching, general)(checkpoint, layer, outputs, inputs)

    return scheme
