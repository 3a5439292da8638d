"""The probe's cases for matrices: each encoding, and each way of multiplying."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.encodings.codes import Codes, Factor, Table
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import FittedInt4, RoundedInt8
from baton.shared.ops.interface import GELU, Activation, Matrices, MatrixFormat
from baton.shared.ops.probe.trial import Case, Trial, one_sequence

_OUTPUTS = 80  # a tile and a part of one
_HALF = (Factor(torch.float16, 32),)
_TWO_LEVELS = Factor(torch.float16, 256), Factor(torch.uint8, 32)
_NVFP4 = Factor(torch.float8_e4m3fn, 16), Factor(torch.float32, 4096, divisor=True)
_ODD_SPAN = Factor(torch.bfloat16, 96)
_W8A8, _BF16 = Int8(256, rotated=True), Floats(torch.bfloat16)

# Between them, the codes have every reader, both kinds of scaling and every type of factor.
_ENCODINGS: dict[str, Encoding] = {
    "fp32": Floats(torch.float32),
    "fp16": Floats(torch.float16),
    "bf16": _BF16,
    "w8a8": _W8A8,
    "w8a8 in small groups": Int8(16, rotated=True),
    "int8 by rows": Int8(608, rotated=False),
    "w4a8": FittedInt4(),
    "4 bits": Codes(4, 32, _HALF),
    "4 bits with offsets": Codes(4, 32, _HALF, _HALF),
    "4 bits in two levels": Codes(4, 32, _TWO_LEVELS, _TWO_LEVELS),
    "4 bits with zero points": Codes(4, 16, (_ODD_SPAN,), (_ODD_SPAN, Factor(torch.int8, 96))),
    "5 bits": Codes(5, 32, _TWO_LEVELS, _TWO_LEVELS),
    "6 bits": Codes(6, 16, (Factor(torch.float16, 128), Factor(torch.int8, 16))),
    "6 bits in two levels": Codes(6, 16, (Factor(torch.float16, 256), Factor(torch.int8, 16))),
    "8 bits": RoundedInt8(),
    "8 bits with zero points": Codes(8, 32, _HALF, (*_HALF, Factor(torch.int8, 32))),
    "IQ4": Codes(4, 32, (Factor(torch.float16, 256), Factor(torch.int8, 32)), table=Table.IQ4),
    "MXFP4": Codes(4, 32, (Factor(torch.float8_e8m0fnu, 32),), table=Table.E2M1),
    "NVFP4": Codes(4, 16, _NVFP4, table=Table.E2M1),
}


def kind_of(encoding: Encoding) -> object:
    """Returns a key that is equal for encodings that take the same path through the kernels."""
    if isinstance(encoding, Codes):
        return encoding.bits, encoding.group, encoding.table, encoding.integer_scaling
    return encoding.rotated if isinstance(encoding, Int8) else encoding


def _format(encoding: Encoding, gated: bool = False) -> MatrixFormat:
    """608 inputs end in a partial stretch. Groups of 256 need whole ones, and so get 768."""
    return MatrixFormat(_OUTPUTS, 768 if encoding == _W8A8 else 608, encoding, gated)


def _factor(trial: Trial, factor: Factor, form: MatrixFormat) -> Tensor:
    shape, dtype = (form.rows, factor.count(form.inputs)), factor.dtype
    if not dtype.is_floating_point:
        return trial.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, *shape).to(dtype)
    if dtype.itemsize == 1:
        low, end = (115, 125) if dtype == torch.float8_e8m0fnu else (0, 0x40)
        return trial.integers(low, end, *shape).to(torch.uint8).view(dtype)
    if factor.divisor:
        return (trial.cpu_floats(*shape) + 9).to(dtype)
    return trial.cpu_floats(*shape, size=2**-9).to(dtype)


def _parts(trial: Trial, form: MatrixFormat) -> Parts:
    shape = form.rows, form.inputs
    match form.encoding:
        case Codes() as codes:
            factors = [_factor(trial, each, form) for each in codes.factors]
            return [trial.integers(0, 1 << codes.bits, *shape).to(torch.uint8), *factors]
        case Int8(group):
            scales = trial.cpu_floats(form.rows, form.inputs // group, size=2**-7).abs()
            return [trial.integers(-128, 128, *shape).to(torch.int8), scales]
        case floats:
            return floats.encode(trial.cpu_floats(*shape))


def random_matrices(
    trial: Trial, form: MatrixFormat, count: int = 1, biased: bool = False
) -> Matrices:
    def stack(of: MatrixFormat) -> list[Tensor]:
        packed = [trial.backend.pack(_parts(trial, of), of) for _ in range(count)]
        return [trial.placed(torch.stack(each)) for each in zip(*packed, strict=True)]

    return Matrices(form, stack(form), stack(form.of_bias)[0] if biased else None)


def _lone_row(encoding: Encoding, trial: Trial) -> list[Tensor]:
    weight = random_matrices(trial, _format(encoding))
    x = trial.floats(1, weight.format.inputs)
    return [trial.run(lambda ops: ops.linear(x, weight), 1)]


def _many_rows(encoding: Encoding, trial: Trial, rows: int = 29) -> list[Tensor]:
    weight = random_matrices(trial, _format(encoding), biased=True)
    x, residual = trial.floats(rows, weight.format.inputs), trial.floats(rows, _OUTPUTS)
    x[0], x[1], x[2] = 0, 1, -1  # the ends of the range of integer sums
    return [trial.run(lambda ops: ops.linear(x, weight, 0.3, residual), len(x))]


def _experts(encoding: Encoding, trial: Trial) -> list[Tensor]:
    """The four experts get 2, 3, 4 and 5 rows."""
    weights = random_matrices(trial, _format(encoding, gated=True), 4)
    x = trial.floats(7, weights.format.inputs)
    choices = trial.placed(torch.tensor([[3, 2]] * 4 + [[1, 0]] * 2 + [[1, 3]]).int())
    return [trial.run(lambda ops: ops.grouped_linear(x, weights, choices), len(x))]


def _embedding(encoding: Encoding, trial: Trial) -> list[Tensor]:
    table = random_matrices(trial, _format(encoding))
    return [trial.run(lambda ops: ops.embed(table, 1.7), one_sequence([0, 63, 64, 79, 17]))]


def _heads(trial: Trial) -> list[Tensor]:
    weights = random_matrices(trial, MatrixFormat(48, 96, Int8.rotating(96)), 3)
    x = trial.floats(5, 3, 96)
    return [trial.run(lambda ops: ops.linear(x, weights), len(x))]


def _activations(trial: Trial) -> list[Tensor]:
    gated = random_matrices(trial, MatrixFormat(48, 64, Int8.rotating(64), gated=True), biased=True)
    x = trial.floats(5, 64, size=8)

    def run(activation: Activation) -> Tensor:
        weight = replace(gated, activation=activation)
        return trial.run(lambda ops: ops.linear(x, weight), len(x))

    return [run(GELU), run(Activation(1.702, 0, 3, 1))]


def _reordered(trial: Trial) -> list[Tensor]:
    """Each choice has an input of its own, and each matrix takes it in its own order."""
    order = trial.placed(torch.stack([trial.shuffled(96) for _ in range(3)]))
    weights = replace(
        random_matrices(trial, MatrixFormat(48, 96, Codes(4, 32, _HALF)), 3), order=order
    )
    x, choices = trial.floats(5, 2, 96), trial.placed(trial.integers(0, 3, 5, 2))
    return [trial.run(lambda ops: ops.grouped_linear(x, weights, choices), len(x))]


def _shared_inputs(trial: Trial) -> list[Tensor]:
    weights = random_matrices(trial, MatrixFormat(48, 64, Int8.rotating(64)), 3, biased=True)
    x, choices = trial.floats(6, 64), trial.placed(trial.integers(0, 3, 6, 1))
    sources = trial.placed(torch.tensor([0, 0, 1, 3, 3, 4]).int()[:, None])
    return [trial.run(lambda ops: ops.grouped_linear(x, weights, choices, sources), len(x))]


def _denormals(trial: Trial) -> list[Tensor]:
    """The inputs are normal, but their products and sums are not."""
    weight = random_matrices(trial, MatrixFormat(16, 32, Floats(torch.float32)))
    weight.encoded[0].mul_(2**-64)
    x = trial.floats(3, 32, size=2**-64)
    return [trial.run(lambda ops: ops.linear(x, weight, 2.0**126), len(x))]


def _rounding(encoding: Encoding, trial: Trial) -> Parts:
    return trial.backend.encode(trial.cpu_floats(21, _format(encoding).inputs), encoding)


def _cases_of(name: str, encoding: Encoding) -> list[Case]:
    uses: dict[str, Callable[[Encoding, Trial], list[Tensor]]]
    uses = {"a lone row": _lone_row, "many rows": _many_rows, "experts": _experts}
    if not isinstance(encoding, Codes):  # A GPU has other tiles for these.
        uses["a prompt"] = partial(_many_rows, rows=100)
    if not isinstance(encoding, Int8):
        uses["embedding"] = _embedding
    return [
        Case(f"{name}: {use}", partial(compute, encoding), encoding != _BF16, encoding=encoding)
        for use, compute in uses.items()
    ]


CASES = [
    *(case for name, encoding in _ENCODINGS.items() for case in _cases_of(name, encoding)),
    *(
        Case(f"{name}: rounding", partial(_rounding, _ENCODINGS[name]), encoding=_ENCODINGS[name])
        for name in ("w8a8", "w4a8", "8 bits")
    ),
    Case("a matrix for each head", _heads),
    Case("gated matrices", _activations),
    Case("reordered inputs", _reordered),
    Case("shared inputs", _shared_inputs),
    Case("denormals", _denormals, short=True),
]
