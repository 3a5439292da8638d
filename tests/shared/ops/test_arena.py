import torch

from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import MatrixFormat
from tests.support.kernels import packed, run


def test_a_row_overwrites_no_other_row_that_has_yet_to_be_read(native):
    """A free buffer of 8 x 32 has the size of one of 4 x 64, whose first row covers two."""
    native.set_threads(1)
    form, tall = MatrixFormat(32, 32, Floats(torch.float32)), torch.randn(8, 32)
    weight = packed(native, torch.eye(32)[None], form)

    def forward(ops):
        product = ops.grouped_linear(tall, weight, choices)
        doubled = ops.add(product[:, 0], product[:, 0])
        del product
        return ops.concat(doubled, doubled)

    choices = torch.zeros(8, 1, dtype=torch.int32)
    assert torch.equal(run(native, forward, 4), 2 * tall[:4].repeat(1, 2))
