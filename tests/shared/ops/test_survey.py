"""The survey behind benchmarks/scaling.py, and how the kernels divide work among many threads."""

import pytest
import torch

from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.native.tuning import UNMEASURED
from benchmarks.scaling import Survey, busiest
from tests.support.kernels import packed, run


@pytest.mark.parametrize(
    ("rows", "tiles", "threads", "pieces"),
    [
        (1, 8, 1, 2),
        (1, 8, 64, 8),
        (1, 360, 64, 120),
        (60, 2, 1, 2),
        (60, 2, 64, 60),
        (16, 64, 64, 64),
        (16, 80, 64, 160),  # Whole tiles would give some threads twice the work of the others.
    ],
)
def test_a_product_is_cut_to_suit_the_threads_and_keeps_its_bits(
    native, rows, tiles, threads, pieces
):
    form, survey = MatrixFormat(64 * tiles, 32, Floats(torch.float32)), Survey(native._library)
    x, weight = torch.randn(rows, 32), packed(native, torch.randn(1, form.rows, 32), form)
    results = []

    def multiply():
        results.append(run(native, lambda ops: ops.linear(x, weight), rows))

    native.set_tuning(UNMEASURED)  # with four streams
    multiply()
    with survey.labelling(1):
        (product,) = survey.run(multiply, threads)
    assert len(product.loops[-1]) == pieces
    assert torch.equal(*results)


def test_each_piece_goes_to_the_core_that_is_free_first():
    assert [busiest([3, 1, 1, 2], cores) for cores in (1, 2, 64)] == [7, 4, 3]
