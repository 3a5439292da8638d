"""AWQ, as AutoAWQ and GPTQModel save it. Its smoothing is already folded into the weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.config import ModelConfig
from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.models.quantized.bits import unpacked, word_count
from baton.shared.models.quantized.integers import Integers, scale_type
from baton.shared.models.quantized.overrides import with_overrides
from baton.shared.models.quantized.scheme import Quantization, Scheme, refusing_bias

_WORDS = ("I32",)


def describe(settings: ModelConfig) -> Quantization:
    names = "awq", "awq_marlin", "auto_awq", "moe_wna16"
    return Quantization(with_overrides(settings, _scheme), names)


def _scheme(general: ModelConfig, own: ModelConfig) -> Scheme:
    version = general.text("version", "checkpoint_format", "format", default="gemm").lower()
    if general.text("backend", default="auto") == "llm-awq":
        version = "llm-awq"
    if version not in ("gemm", "gemv"):
        raise SetupError(f"AWQ's version {version} is not supported. These are: gemm, gemv.")
    bits = own.integer("bits", default=general.integer("bits", "w_bit", default=4))
    if bits != 4:
        raise SetupError(f"AWQ with {bits} bits is not supported. It must have 4.")
    size = general.integer("group_size", "q_group_size", default=128, minimum=-1)
    integers = Integers(bits, own.integer("group_size", default=size, minimum=-1))
    return _Gemm(integers) if version == "gemm" else _Gemv(integers)


@dataclass(frozen=True)
class _Gemm:
    """`qweight` is [inputs, outputs], and `scales` and `qzeros` are [groups, outputs]. The first
    and the last are packed along the outputs."""

    integers: Integers

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        groups, width = self.integers.groups(inputs), word_count(outputs, 4)
        words = checkpoint.tensor(f"{layer}.qweight", inputs, width, dtypes=_WORDS)
        zeros = checkpoint.tensor(f"{layer}.qzeros", groups, width, dtypes=_WORDS)
        scales = checkpoint.tensor(f"{layer}.scales", groups, outputs)
        return self.integers.matrix(
            words.name,
            (outputs, inputs),
            refusing_bias(checkpoint, layer, outputs, lambda rows: _interleaved(words, rows)),
            lambda rows: scales.read()[:, rows].T,
            scale_type(checkpoint, f"{layer}.scales"),
            lambda rows: _interleaved(zeros, rows),
        )


def _interleaved(source: LazyTensor, rows: slice) -> Tensor:
    """Unpacks some outputs of [n, outputs / 8] words to [outputs, n]. Of a word's eight outputs,
    the even ones are in its low half."""
    first = rows.start // 8
    words = source.read()[:, first : word_count(rows.stop, 4)].T.contiguous()
    shifts = torch.tensor([16 * (n % 2) + 4 * (n // 2) for n in range(8)], dtype=torch.int32)
    fields = (words[:, None] >> shifts[:, None]).to(torch.uint8).flatten(0, 1)
    return fields[rows.start - 8 * first : rows.stop - 8 * first] & 15


@dataclass(frozen=True)
class _Gemv:
    """Every tensor has a row for each output. The rows of `qzeros` and `scales` are padded."""

    integers: Integers

    def __call__(self, checkpoint: Checkpoint, layer: str, outputs: int, inputs: int) -> LazyTensor:
        groups, size = self.integers.groups(inputs), self.integers.group_size
        multiple = {32: 4, 64: 2}.get(size, 1)
        width = math.ceil(word_count(groups, 4) / multiple) * multiple
        words = checkpoint.tensor(f"{layer}.qweight", outputs, inputs // 8, dtypes=_WORDS)
        zeros = checkpoint.tensor(f"{layer}.qzeros", outputs, width, dtypes=_WORDS)
        scales = checkpoint.tensor(f"{layer}.scales", outputs, 8 * width)
        return self.integers.matrix(
            words.name,
            (outputs, inputs),
            refusing_bias(checkpoint, layer, outputs, lambda rows: unpacked(words.read()[rows], 4)),
            lambda rows: scales.read()[rows, :groups],
            scale_type(checkpoint, f"{layer}.scales"),
            lambda rows: unpacked(zeros.read()[rows], 4)[:, :groups],
        )
