"""The codes that Baton computes from floats."""

import pytest
import torch

from baton.shared.ops.encodings.rounded import GROUP, FittedInt4, RoundedInt8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def awkward_matrix():
    """Has rows of very different sizes, a short last span, and groups that fit no line."""
    matrix = torch.randn(37, 352) * 10.0 ** torch.linspace(-20, 20, 37)[:, None]
    matrix[0], matrix[1], matrix[2, :32], matrix[3] = 0, 0.3, 0, torch.rand(352) + 1
    matrix[4, 5] *= 50
    return matrix


@pytest.mark.parametrize("codes", [FittedInt4(), RoundedInt8()], ids=["4", "8"])
def test_every_back_end_computes_the_same_codes(native, codes):
    for matrix in (awkward_matrix(), torch.randn(64, 512).bfloat16(), torch.randn(64, 96).T):
        for ours, expected in zip(native.encode(matrix, codes), codes.encode(matrix), strict=True):
            assert ours.dtype == expected.dtype and torch.equal(ours, expected)


def squared_error(codes, matrix):
    return (codes.decode(codes.encode(matrix)) - matrix).square().mean()


def test_fitted_levels_lower_the_error_on_normal_weights():
    """Levels that simply span each group would have 0.006."""
    assert squared_error(FittedInt4(), torch.randn(512, 512)) < 0.0049


def test_eight_bits_have_nearly_the_error_of_exact_scales():
    """Rounding to a step has a twelfth of its square as the error. Scales in bf16 add 2%."""
    matrix = torch.randn(512, 512)
    steps = matrix.view(-1, GROUP).abs().amax(1) / 127
    assert squared_error(RoundedInt8(), matrix) < 1.03 * steps.square().mean() / 12


@pytest.mark.parametrize("codes", [FittedInt4(), RoundedInt8()], ids=["4", "8"])
def test_no_weight_is_off_by_more_than_a_level(codes):
    matrix = awkward_matrix()
    errors = (codes.decode(codes.encode(matrix)) - matrix).abs().amax(1)
    assert (errors <= 2 * matrix.abs().amax(1) / (2**codes.bits - 1)).all()
