"""Matrices of codes: the kernels against the encoding's own reference."""

import itertools
import random

import pytest
import torch

from baton.shared.ops.encodings.codes import Codes, Factor, Table
from baton.shared.ops.encodings.rounded import FittedInt4
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.tuning import OPPOSITE, UNMEASURED
from tests.support.kernels import REFERENCE, embedded, packed, run

HALF, BYTE = Factor(torch.float16, 32), Factor(torch.uint8, 32)
TWO_LEVELS = Factor(torch.float16, 256), BYTE
HALF_STRETCH = Factor(torch.float16, 128), BYTE
ENCODINGS = {
    "symmetric": Codes(4, 32, (HALF,)),
    "two levels": Codes(4, 32, TWO_LEVELS, TWO_LEVELS),
    "signed offsets": FittedInt4(),
    "two levels, cut for a rank": Codes(4, 32, HALF_STRETCH, HALF_STRETCH),
    "five bits": Codes(5, 32, TWO_LEVELS, TWO_LEVELS),
    "six bits": Codes(6, 16, (Factor(torch.float16, 256), Factor(torch.int8, 16))),
    "six bits, cut for a rank": Codes(6, 16, (Factor(torch.float16, 128), Factor(torch.int8, 16))),
    "eight bits": Codes(8, 32, (HALF,)),
    "eight bits and zero points": Codes(8, 32, (HALF,), (HALF, Factor(torch.int8, 32))),
    "IQ4": Codes(4, 32, (Factor(torch.float16, 256), Factor(torch.int8, 32)), table=Table.IQ4),
    "IQ4 with one level": Codes(4, 32, (HALF,), table=Table.IQ4),
    "exponents": Codes(4, 32, (Factor(torch.float8_e8m0fnu, 32),), table=Table.E2M1),
    "a divisor": Codes(
        4,
        16,
        (Factor(torch.float8_e4m3fn, 16), Factor(torch.float32, 4096, divisor=True)),
        table=Table.E2M1,
    ),
    "an odd span": Codes(
        4, 16, (Factor(torch.bfloat16, 96),), (Factor(torch.bfloat16, 96), Factor(torch.int8, 96))
    ),
}
each_encoding = pytest.mark.parametrize("codes", ENCODINGS.values(), ids=ENCODINGS)


def random_parts(form):
    def values(factor):
        shape = form.rows, factor.count(form.inputs)
        if not factor.dtype.is_floating_point:
            limits = torch.iinfo(factor.dtype)
            return torch.randint(limits.min, limits.max + 1, shape, dtype=factor.dtype)
        signs = torch.randn(shape).sign() if factor.dtype.is_signed else 1
        return (signs * 2 ** (-9 * torch.rand(shape))).to(factor.dtype)

    codes = torch.randint(1 << form.encoding.bits, (form.rows, form.inputs), dtype=torch.uint8)
    return [codes, *map(values, form.encoding.factors)]


def experts(backend, x, stack, form, choices, **extras):
    weights = packed(backend, stack, form, **extras)
    return run(backend, lambda ops: ops.grouped_linear(x, weights, choices), len(x))


def whole_numbers(codes, *shape):
    """Inputs that no back end rounds, because every group has the scale 1."""
    x = torch.randint(-127, 128, shape).float()
    x[..., ::16] = 127
    if codes.table is Table.IQ4:  # Its scale also covers sums of two and of eight.
        x = torch.randint(-18, 19, shape).float()
        x[..., ::16], x[..., 1::16] = 127, -18
    return x


@each_encoding
def test_random_shapes_agree_with_the_decoded_weights(native, codes):
    rng = random.Random(0)
    for _ in range(12):
        form = MatrixFormat(rng.randint(1, 150), 32 * rng.randint(1, 20), codes)
        rows, stack = rng.choice([1, 2, 5, 7, 33, 250]), [random_parts(form) for _ in range(3)]
        x, choices = whole_numbers(codes, rows, form.inputs), torch.randint(3, (rows, 2)).int()
        products = torch.stack([x.double() @ codes.decode(each).double().T for each in stack], 1)
        expected = products[torch.arange(rows)[:, None], choices]
        for backend in (native, REFERENCE):
            got = experts(backend, x, stack, form, choices)
            assert (got - expected).norm() < 2e-6 * expected.norm()


@each_encoding
def test_inputs_are_rounded_as_the_encoding_says(native, codes):
    form = MatrixFormat(70, 608, codes)
    parts, x = random_parts(form), torch.randn(9, 608) ** 3
    weight = packed(native, [parts], form)
    got = run(native, lambda ops: ops.linear(x, weight), len(x))
    expected = codes.round_inputs(x) @ codes.decode(parts).T
    assert (got - expected).norm() < (x @ codes.decode(parts).T - expected).norm() / 20


@each_encoding
def test_a_row_has_the_same_bits_in_any_batch_and_on_every_instruction_set(native, codes):
    form = MatrixFormat(300, 608, codes)
    x, stack = torch.randn(450, 608), [random_parts(form) for _ in range(2)]
    choices = torch.randint(2, (450, 2), dtype=torch.int32)
    together = experts(NativeBackend("portable"), x, stack, form, choices)
    assert torch.equal(experts(native, x, stack, form, choices), together)
    native.set_threads(1)
    some_rows = slice(0, 1), slice(449, 450), slice(3, 8), slice(100, 123)
    for tuning, rows in itertools.product((UNMEASURED, OPPOSITE), some_rows):
        native.set_tuning(tuning)
        assert torch.equal(experts(native, x[rows], stack, form, choices[rows]), together[rows])


@each_encoding
@pytest.mark.parametrize("rows", [1, 13])
def test_sums_are_exact_at_the_ends_of_the_range(native, codes, rows):
    """Where sums in 16 bits would overflow."""
    form, top = MatrixFormat(64, 64, codes), (1 << codes.bits) - 1
    levels, *factors = random_parts(form)
    levels[:] = torch.tensor([0, top // 2, top // 2 + 1, top]).repeat(16)[:, None]
    parts = [levels, *(torch.ones(each.shape).to(each.dtype) for each in factors)]
    x = torch.tensor([127.0, -127.0]).repeat(7)[:rows, None].repeat(1, 64)
    weight = packed(native, [parts], form)
    for tuning in (UNMEASURED, OPPOSITE):
        native.set_tuning(tuning)
        got = run(native, lambda ops: ops.linear(x, weight), rows)
        assert torch.equal(got, codes.round_inputs(x) @ codes.decode(parts).T)


def test_iq4_s_sums_fit_16_bits_however_the_inputs_are_spread(native):
    """Inputs of one sign meet the lowest and the highest level. Few inputs or many are large."""
    codes = ENCODINGS["IQ4 with one level"]
    form, levels = MatrixFormat(2, 32, codes), torch.tensor([[0], [15]], dtype=torch.uint8)
    parts = [levels.repeat(1, 32), torch.ones(2, 1, dtype=torch.float16)]
    x = torch.rand(4000, 32) ** (2 ** torch.linspace(-6, 6, 4000))[:, None]
    x[::2] *= -1
    weight = packed(native, [parts], form)
    got = run(native, lambda ops: ops.linear(x, weight), len(x))
    torch.testing.assert_close(got, x @ codes.decode(parts).T, rtol=0.04, atol=0)


@each_encoding
def test_an_embedding_is_the_decoded_row(native, codes):
    form, tokens = MatrixFormat(150, 608, codes), [0, 63, 64, 149, 17]
    parts = random_parts(form)
    for backend in (native, REFERENCE):
        got = embedded(backend, packed(backend, [parts], form), tokens)
        torch.testing.assert_close(got, 2 * codes.decode(parts)[tokens], rtol=3e-7, atol=0)


def test_each_matrix_takes_its_inputs_in_its_own_order(native):
    form = MatrixFormat(40, 96, ENCODINGS["symmetric"], gated=True)
    x, stack = torch.randn(5, 96), [random_parts(form) for _ in range(2)]
    order = torch.stack([torch.randperm(96) for _ in stack]).int()
    choices = torch.tensor([[1, 0]] * 5, dtype=torch.int32)
    for backend in (native, REFERENCE):
        got = experts(backend, x, stack, form, choices, order=order)
        assert torch.equal(got, experts(backend, x[:, order[[1, 0]]], stack, form, choices))
