"""The codes that Baton computes from floats."""

import pytest
import torch

from baton.shared.ops.encodings.rounded import FittedInt4, RoundedInt8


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


@pytest.mark.parametrize(("codes", "limit"), [(FittedInt4(), 0.0049), (RoundedInt8(), 3e-5)])
def test_the_error_on_normal_weights(codes, limit):
    """Levels that simply span each group would have 0.006 in 4 bits."""
    matrix = torch.randn(512, 512)
    assert (codes.decode(codes.encode(matrix)) - matrix).square().mean() < limit


@pytest.mark.parametrize("codes", [FittedInt4(), RoundedInt8()], ids=["4", "8"])
def test_no_weight_is_off_by_more_than_a_level(codes):
    matrix = awkward_matrix()
    errors = (codes.decode(codes.encode(matrix)) - matrix).abs().amax(1)
    assert (errors <= 2 * matrix.abs().amax(1) / (2**codes.bits - 1)).all()
