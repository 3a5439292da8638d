"""GPTQ, as AutoGPTQ and GPTQModel save it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized.bits import unpacked, word_count, words_around
from baton.shared.models.quantized.integers import Integers, scale_type
from baton.shared.models.quantized.overrides import with_overrides
from baton.shared.models.quantized.scheme import Quantization, Rows, Scheme, refusing_bias

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def describe(settings: ModelConfig) -> Quantization:
    names = "gptq", "gptq_marlin", "auto_gptq", "moe_wna16"
    return Quantization(with_overrides(settings, _scheme), names)


def _scheme(general: ModelConfig, own: ModelConfig) -> Scheme:
    def flag(key: str, default: bool = False) -> bool:
        return own.flag(key, default=general.flag(key, default=default))

    general.require("is_marlin_format", False)
    layout = general.text("checkpoint_format", "format", default="gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise SetupError(f"GPTQ's format {layout} is not supported. These are: gptq, gptq_v2.")
    bits = own.integer("bits", default=general.integer("bits"))
    if bits not in (2, 3, 4, 8):
        raise SetupError(f"GPTQ with {bits} bits is not supported. It may have 2, 3, 4 or 8.")
    size = general.integer("group_size", default=-1, minimum=-1)
    # Without a setting, the tensors are obeyed, which is always right and a little slower.
    return _Gptq(
        Integers(bits, own.integer("group_size", default=size, minimum=-1)),
        symmetric=flag("sym"),
        reordered=flag("desc_act", default=True) and not flag("static_groups"),
        zeros_less_one=layout == "gptq",
    )


@dataclass(frozen=True)
class _Gptq:
    """`qweight` is [inputs, outputs], packed along the inputs. `scales` and `qzeros` are [groups,
    outputs], and the latter is packed along the outputs. `g_idx` has each input's group."""

    integers: Integers
    symmetric: bool
    reordered: bool
    zeros_less_one: bool  # The first version of the format stores each zero point minus 1.

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        bits, groups = self.integers.bits, self.integers.groups(inputs)
        words = checkpoint.tensor(
            f"{layer}.qweight", word_count(inputs, bits), outputs, dtypes=("I32",)
        )
        scales = checkpoint.tensor(f"{layer}.scales", groups, outputs)
        zeros = checkpoint.tensor(
            f"{layer}.qzeros", groups, word_count(outputs, bits), dtypes=("I32",)
        )
        index = order = None
        if f"{layer}.g_idx" in checkpoint:
            index = checkpoint.tensor(f"{layer}.g_idx", inputs, dtypes=("I32", "I64"))
            order = self.integers.order(index) if self.reordered and groups > 1 else None
        zero_points = self._zero_points(zeros)

        def codes(rows: slice) -> Tensor:
            if self.symmetric and (zero_points(rows) != self.integers.middle).any():
                raise SetupError(
                    f"The zero points in {zeros.name} are not symmetric. Either sym should be "
                    "false in the quantisation's settings, or checkpoint_format is wrong."
                )
            if index and not order:
                self._check_in_order(index)
            return unpacked(words.read()[:, rows].T, bits)[:, :inputs]

        return self.integers.matrix(
            words.name,
            (outputs, inputs),
            refusing_bias(checkpoint, layer, outputs, codes),
            lambda rows: scales.read()[:, rows].T,
            scale_type(checkpoint, f"{layer}.scales"),
            None if self.symmetric else zero_points,
            order,
        )

    def _zero_points(self, zeros: LazyTensor) -> Rows:
        bits = self.integers.bits

        def read(rows: slice) -> Tensor:
            around, own = words_around(rows, bits)
            words = zeros.read()[:, around]
            if not self.zeros_less_one:
                fields = unpacked(words, bits)
            elif bits in _ONE_IN_EACH_FIELD:
                # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
                fields = unpacked(words + _ONE_IN_EACH_FIELD[bits], bits)
            else:
                fields = (unpacked(words, bits) + 1) % (1 << bits)
            return fields[:, own].T

        return read

    def _check_in_order(self, index: LazyTensor) -> None:
        if not torch.equal(index.read().long(), self.integers.group_of_each(index.shape[0])):
            raise SetupError(
                f"The tensor {index.name} reorders the inputs. The quantisation's settings should "
                "then have desc_act true and static_groups false."
            )
