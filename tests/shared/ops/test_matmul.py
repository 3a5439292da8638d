import itertools
import random

import pytest
import torch

from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.tuning import OPPOSITE, UNMEASURED
from tests.support.kernels import REFERENCE, TUNINGS, embedded, packed, run

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]
# The reference rounds its bf16 results, and an int8 value can fall either side of a tie.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-5, torch.bfloat16: 3e-2, torch.int8: 5e-3}


def form_of(outputs, inputs, dtype, gated=False):
    encoding = Int8.rotating(inputs) if dtype == torch.int8 else Floats(dtype)
    return MatrixFormat(outputs, inputs, encoding, gated)


def random_stack(form, count=1):
    return torch.randn(count, form.rows, form.inputs) / form.inputs**0.5


def experts(backend, x, stack, form, choices):
    weights = packed(backend, stack, form)
    return run(backend, lambda ops: ops.grouped_linear(x, weights, choices), len(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_shapes_agree_with_torch(native, dtype):
    rng = random.Random(0)
    for _ in range(25):
        rows, chosen = rng.choice([1, 2, 5, 7, 33, 500]), rng.randint(1, 3)
        form = form_of(rng.randint(1, 150), 16 * rng.randint(1, 40), dtype, rng.random() < 0.5)
        x = torch.randn(rows, *rng.choice([(), (chosen,)]), form.inputs)
        case = x, random_stack(form, 4), form, torch.randint(4, (rows, chosen), dtype=torch.int32)
        limit = TOLERANCE[dtype]
        got, expected = experts(native, *case), experts(REFERENCE, *case)
        torch.testing.assert_close(got, expected, atol=limit, rtol=limit)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_alone_and_in_any_batch(native, dtype):
    form = form_of(100, 576, dtype, gated=True)
    x, stack = torch.randn(450, 576), random_stack(form, 2)
    choices = torch.randint(2, (450, 2), dtype=torch.int32)
    together = experts(native, x, stack, form, choices)
    native.set_threads(1)
    for rows in (slice(0, 1), slice(449, 450), slice(3, 8), slice(100, 123)):
        assert torch.equal(experts(native, x[rows], stack, form, choices[rows]), together[rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("outputs", [1, 64, 300, 650])
def test_a_lone_row_has_the_same_bits_over_any_number_of_streams(native, dtype, outputs):
    form = form_of(outputs, 80, dtype)
    x, weight = torch.randn(2, 80), packed(native, random_stack(form), form)
    together = run(native, lambda ops: ops.linear(x, weight), 2)
    for threads, tuning in itertools.product((1, 2, 3, 16), TUNINGS):
        native.set_threads(threads)
        native.set_tuning(tuning)
        assert torch.equal(run(native, lambda ops: ops.linear(x, weight), 1), together[:1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "gated"), [(40, False), (200, False), (96, True)])
def test_blocks_of_rows_have_the_same_bits_however_they_read_a_tile(native, dtype, outputs, gated):
    """The inputs make several stretches and part of one."""
    form = form_of(outputs, 704, dtype, gated)
    x, weight = torch.randn(30, form.inputs), packed(native, random_stack(form), form)
    together = run(native, lambda ops: ops.linear(x, weight), 30)
    for threads, tuning, rows in itertools.product((1, 3), TUNINGS, (7, 13, 24, 25)):
        native.set_threads(threads)
        native.set_tuning(tuning)
        assert torch.equal(run(native, lambda ops: ops.linear(x, weight), rows), together[:rows])


@pytest.mark.parametrize("group", [16, 256, 512, 528, 4096])
def test_shifted_sums_have_the_same_bits_at_the_extremes(native, group):
    """Constant rows and weights give the largest sums, and the largest sums of low bytes."""
    form = MatrixFormat(128, 2 * group, Int8(group, rotated=False))
    x, stack = torch.randn(20, form.inputs), random_stack(form)
    x[:8] = torch.tensor([1, -1, 64, -64, 63, -63, 127, -127])[:, None]
    stack[0, :64] = torch.linspace(-127, 127, 64).round()[:, None]
    x[:8, ::group], stack[0, :64, ::group] = 127, 127
    x[0, 1::2] = 0
    weight = packed(native, stack, form)
    for rows in (2, 3, 5, 6, 20):
        results = []
        for tuning in (UNMEASURED, OPPOSITE):
            native.set_tuning(tuning)
            results.append(run(native, lambda ops: ops.linear(x, weight), rows))
        assert torch.equal(*results)


def test_linear_scales_and_adds_the_residual(native):
    form = form_of(48, 32, torch.float32)
    x, stack, residual = torch.randn(9, 32), random_stack(form), torch.randn(9, 48)
    weight = packed(native, stack, form)
    got = run(native, lambda ops: ops.linear(x, weight, 0.25, residual), 9)
    torch.testing.assert_close(got, residual + 0.25 * x @ stack[0].T)


def test_int8_survives_an_outlier_and_a_row_of_zeros(native):
    form = form_of(64, 1024, torch.int8)
    x, stack = torch.randn(2, 1024), random_stack(form)
    x[0, 7], x[1] = 300, 0
    stack[0, :, 7] = 0  # One plain scale would round nearly all of the first row to 0.
    weight = packed(native, stack, form)
    got, expected = run(native, lambda ops: ops.linear(x, weight), 2), x @ stack[0].T
    assert (got[0] - expected[0]).norm() < 0.15 * expected[0].norm()
    assert not got[1].any()


@pytest.mark.parametrize("rows", [1, 13])
def test_int8_sums_are_exact_at_the_ends_of_the_range(native, rows):
    """Where a 16-bit sum of two products would saturate."""
    form = MatrixFormat(64, 96, Int8(96, rotated=False))
    values = torch.tensor([-128, 127, 127])[torch.randint(3, (64, 96))].to(torch.int8)
    x = torch.tensor([-127.0, -65, -64, 0, 64, 65, 127])[torch.randint(7, (rows, 96))]
    x[:, 0] = 127  # so that the scale is 1
    weight = packed(native, [(values, torch.ones(64, 1))], form)
    assert torch.equal(run(native, lambda ops: ops.linear(x, weight), rows), x @ values.float().T)


def test_every_instruction_set_packs_the_same_bytes(native):
    form = form_of(70, 1536, torch.int8)
    stack = random_stack(form)
    ours, portable = packed(native, stack, form), packed(NativeBackend("portable"), stack, form)
    assert all(map(torch.equal, ours.encoded, portable.encoded))


@pytest.mark.parametrize("group", [16, 32, 64, 128, 512, 8192])
@pytest.mark.parametrize("groups", [1, 3, 4, 6])
def test_each_group_is_rotated_and_rounded_by_itself(native, group, groups):
    """Groups that are rounded side by side differ in size by up to 60 orders of magnitude."""
    encoding, x = Int8(group, rotated=True), torch.randn(8, groups, group)
    x *= torch.tensor([0, 1e-42, 1e-30, 1, 1e30])[torch.randint(5, (8, groups, 1))]
    values, scales = native.encode(x.flatten(1), encoding)
    alone = NativeBackend("portable").encode(x.flatten(0, 1), encoding)
    assert torch.equal(values, alone[0].view_as(values))
    assert torch.equal(scales, alone[1].view_as(scales))
    expected = encoding.encode(x.flatten(1))
    assert (values.int() - expected[0]).abs().max() <= 1
    torch.testing.assert_close(scales, expected[1], rtol=1e-4, atol=1e-32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_the_bias_comes_before_the_gate(native, dtype, gated):
    form = form_of(70, 64, dtype, gated)
    x, stack, bias = torch.randn(3, 64), random_stack(form), 3 * torch.randn(1, form.rows, 1)
    expected = x @ stack[0].T + bias.flatten()
    if gated:
        expected = torch.nn.functional.silu(expected[:, :70]) * expected[:, 70:]
    for backend in (native, REFERENCE):
        weight = packed(backend, stack, form, bias=packed(backend, bias, form.of_bias).encoded[0])
        got = run(backend, lambda ops, weight=weight: ops.linear(x, weight), 3)
        assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_packed_matrix_of_floats_serves_as_an_embedding_table(native, dtype):
    form = form_of(150, 48, dtype)
    stack, tokens = random_stack(form), [0, 63, 64, 149, 17]
    assert torch.equal(
        embedded(native, packed(native, stack, form), tokens),
        2 * stack[0, tokens].to(dtype).float(),
    )
