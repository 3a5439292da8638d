"""Work that joins an earlier launch has the bits of a launch of its own."""

import pytest
import torch

from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import FittedInt4
from baton.shared.ops.interface import CacheSpec, Matrices, MatrixFormat, RoutingRule
from baton.shared.ops.triton import launch
from tests.support.kernels import as_stored, packed, run

BF16, INT8, INT4 = Floats(torch.bfloat16), Int8.rotating(64), FittedInt4()
ROWS = 3


@pytest.fixture
def kernels_of(triton, monkeypatch):
    """Returns the names of a pass's kernels, once it has given the same result unfused."""
    names, usual = [], launch.Launch.run
    monkeypatch.setattr(
        launch.Launch, "run", lambda own: names.append(own.kernel.fn.__name__) or usual(own)
    )

    def compare(forward, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(launch, "_MOST_HELD", 0)
            expected = run(triton, forward, *arguments or [ROWS])
        names.clear()
        assert run(triton, forward, *arguments or [ROWS]).equal(expected)
        return " ".join(names)

    return compare


def floats(on, *shape):
    return torch.randn(shape, device=on.device)


def matrix(on, inputs, encoding, outputs=32):
    form = MatrixFormat(outputs, inputs, encoding)
    encoded = packed(on, torch.randn(1, outputs, inputs), form).encoded
    return Matrices(form, [each.to(on.device) for each in encoded])


def normalizing(on, *shape):
    x, weight = floats(on, ROWS, *shape), floats(on, shape[-1])
    return lambda ops: ops.norm(x, weight, weight, 1e-6, False)


@pytest.mark.parametrize(
    ("shape", "encoding", "kernels"),
    [
        ([192], BF16, "norm matmul"),
        ([192], INT8, "norm matmul"),
        ([1088], INT8, "norm matmul"),  # A row has two programs.
        ([256], INT4, "norm matmul"),
        ([3, 64], INT8, "norm matmul"),
        ([4, 32], INT8, "norm quantize matmul"),  # A group has two heads.
        ([96], Int8(96, rotated=False), "norm quantize matmul"),
    ],
)
def test_a_norm_rounds_its_result_if_it_has_whole_groups(
    triton, kernels_of, shape, encoding, kernels
):
    norm, weight = normalizing(triton, *shape), matrix(triton, torch.Size(shape).numel(), encoding)
    assert kernels_of(lambda ops: ops.linear(norm(ops).flatten(1), weight)) == kernels


def test_a_part_of_a_result_and_a_second_rounding_have_their_own_launches(triton, kernels_of):
    norm, half = normalizing(triton, 128), matrix(triton, 64, INT8)
    assert kernels_of(lambda ops: ops.linear(norm(ops)[:, :64], half)) == "norm quantize matmul"
    first, second = matrix(triton, 128, INT8), matrix(triton, 128, BF16)

    def both(ops):
        x = norm(ops)
        return ops.linear(x, first, residual=ops.linear(x, second))

    assert kernels_of(both) == "norm matmul quantize matmul"


def test_a_product_in_bf16_rounds_its_result_for_the_next(triton, kernels_of):
    x = floats(triton, ROWS, 64)
    first, second = matrix(triton, 64, BF16, outputs=48), matrix(triton, 48, BF16)
    kernels = kernels_of(lambda ops: ops.linear(ops.linear(x, first), second))
    assert kernels == "take_rows matmul matmul"


@pytest.mark.parametrize(
    ("shape", "part", "interleaved", "kernels"),
    [
        ([2, 64], lambda x: x, False, "norm matmul"),
        ([2, 64], lambda x: x[..., :24], False, "norm matmul"),
        ([128], lambda x: x[:, None, :32], False, "norm matmul"),
        ([2, 64], lambda x: x, True, "norm rotate quantize matmul"),
        ([2, 64], lambda x: x[..., 32:], False, "norm rotate quantize matmul"),
        ([2, 64], lambda x: x[:, :1], False, "norm rotate quantize matmul"),
        ([128], lambda x: x.unflatten(1, (2, 64)), False, "norm rotate quantize matmul"),
    ],
)
def test_a_norm_rotates_only_the_first_columns_of_all_its_parts(
    triton, kernels_of, shape, part, interleaved, kernels
):
    norm, weight = normalizing(triton, *shape), matrix(triton, 128, INT8)
    angles = floats(triton, ROWS, part(torch.empty(ROWS, *shape)).shape[-1])

    def forward(ops):
        ops.rotate(part(x := norm(ops)), angles, interleaved)
        return ops.linear(x.flatten(1), weight)

    assert kernels_of(forward) == kernels


def test_a_change_in_place_comes_before_the_rounding(triton, kernels_of):
    norm, weight = normalizing(triton, 64), matrix(triton, 64, INT8)

    def forward(ops):
        ops.soft_cap(x := norm(ops), 0.5)
        return ops.linear(x, weight)

    assert kernels_of(forward) == "norm soft_cap quantize matmul"


@pytest.mark.parametrize("encoding", [BF16, INT8])
def test_the_merge_of_spans_rounds_its_result(triton, kernels_of, encoding):
    spec, batch, q = CacheSpec(1, 128), Batch(16), floats(triton, ROWS, 2, 64)
    cache, weight = triton.new_cache(spec, 272, torch.int8), matrix(triton, 128, encoding)
    cache.write(torch.arange(272).int(), as_stored(torch.randn(272, 1, 128), spec, torch.int8))
    batch.add([0] * ROWS, 260, range(17), ROWS)

    def forward(ops):
        return ops.linear(ops.attention(q, None, None, spec, 0.2).flatten(1), weight)

    assert kernels_of(forward, batch, {spec: cache}) == "cut_rows quantize attend finish matmul"


def test_a_router_counts_its_choices(triton, kernels_of):
    logits, loads = floats(triton, ROWS, 8), []

    def forward(ops):
        choices = ops.route(logits, RoutingRule(2)).choices
        loads.append(torch.zeros(8, dtype=torch.int32, device=triton.device))
        ops.count(choices, loads[-1])
        return choices

    assert kernels_of(forward) == "route"
    expected = logits.topk(2).indices.flatten().bincount(minlength=8).tolist()
    assert [each.tolist() for each in loads] == [expected] * 2
