"""The survey behind benchmarks/scaling.py, and how the kernels divide work among many threads."""

import pytest
import torch
from msgspec.structs import replace

from baton.shared.ops.batch import Batch
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import RoundedInt8
from baton.shared.ops.interface import CacheSpec, MatrixFormat
from baton.shared.ops.native.tuning import UNMEASURED
from benchmarks.scaling import Survey, busiest
from tests.support.kernels import TUNINGS, as_stored, packed, run

FP32 = Floats(torch.float32)


def loops(backend, threads, forward, rows, caches=None):
    """Returns the number of pieces in each parallel loop of a pass, which must give the
    bits that one thread gives."""
    survey, results = Survey(backend._library), []

    def compute():
        results.append(run(backend, forward, rows, caches))

    backend.set_threads(1)
    compute()
    with survey.labelling(1):
        timings = survey.run(compute, threads)
    assert torch.equal(*results)
    return [len(loop) for timing in timings for loop in timing.loops]


@pytest.mark.parametrize(
    ("encoding", "rows", "tiles", "threads", "pieces"),
    [
        (FP32, 1, 8, 1, 2),  # four streams
        (FP32, 1, 8, 64, 32),  # strips
        (FP32, 1, 360, 64, 120),  # three streams
        (FP32, 60, 2, 1, 2),
        (FP32, 4, 2, 64, 32),  # strips, and one row at a time
        (FP32, 16, 64, 64, 64),
        # Codes have no strips.
        (RoundedInt8(), 1, 8, 64, 8),
        (RoundedInt8(), 60, 2, 64, 60),
        (RoundedInt8(), 16, 80, 64, 160),  # Whole tiles would give some threads twice the work.
    ],
)
def test_a_product_is_cut_to_suit_the_threads(native, encoding, rows, tiles, threads, pieces):
    form = MatrixFormat(64 * tiles, 32, encoding)
    x, weight = torch.randn(rows, 32), packed(native, torch.randn(1, form.rows, 32), form)
    native.set_tuning(UNMEASURED)
    assert loops(native, threads, lambda ops: ops.linear(x, weight), rows)[-1] == pieces


@pytest.mark.parametrize(
    "encoding", [FP32, Floats(torch.float16), Floats(torch.bfloat16), Int8(48, rotated=False)]
)
@pytest.mark.parametrize("rows", [1, 2, 5, 13])
def test_strips_keep_the_bits_of_a_bias_a_scale_and_a_residual(native, encoding, rows):
    form = MatrixFormat(240, 336, encoding)
    x, residual = torch.randn(rows, 336), torch.randn(rows, 240)
    bias = packed(native, torch.randn(1, 240, 1), form.of_bias).encoded[0]
    weight = packed(native, torch.randn(1, 240, 336), form, bias=bias)
    for tuning in TUNINGS:
        native.set_tuning(tuning)
        assert loops(native, 15, lambda ops: ops.linear(x, weight, 0.3, residual), rows)[-1] == 15


@pytest.mark.parametrize("encoding", [Floats(torch.bfloat16), Int8.rotating(256)])
@pytest.mark.parametrize("gated", [False, True])
def test_a_heavy_expert_may_take_a_light_one_along(native, encoding, gated):
    form = MatrixFormat(384 // (1 + gated), 256, encoding, gated)
    weights = packed(native, torch.randn(7, form.rows, 256), form)
    choices = torch.repeat_interleave(torch.tensor([1, 40, 3, 0, 25, 9, 4])).int()[:, None]
    x = torch.randn(len(choices), 256)

    def product(rows):
        return lambda ops: ops.grouped_linear(x[rows], weights, choices[rows])

    alone = torch.cat([run(native, product(slice(i, i + 1)), 1) for i in range(len(x))])
    for tuning in TUNINGS:
        native.set_tuning(replace(tuning, streams=1))
        slabs = 4 if native.name.startswith("avx512") else 6
        assert loops(native, 1, product(slice(None)), len(x))[-1] == 6 * slabs
        native.set_tuning(tuning)
        native.set_threads(3)
        assert torch.equal(run(native, product(slice(None)), len(x)), alone)


@pytest.mark.parametrize(("rows", "pieces"), [(1, [1]), (24, [24])])
def test_work_on_rows_shares_a_loop_with_the_rounding_of_a_products_inputs(native, rows, pieces):
    form = MatrixFormat(64, 1024, RoundedInt8())
    x, weight = torch.randn(rows, 1024), packed(native, torch.randn(1, 64, 1024), form)
    gains = torch.randn(1024)

    def forward(ops):
        return ops.linear(ops.norm(ops.add(x, x), gains, None, 1e-5, False), weight)

    assert loops(native, 64, forward, rows)[:-1] == pieces


@pytest.mark.parametrize(("rows", "pieces"), [(1, [1, 32, 1]), (32, [32])])
def test_heavy_work_on_few_rows_is_cut_into_its_parts(native, rows, pieces):
    x = torch.randn(rows, 64, 512)

    def forward(ops):
        gated = ops.gate(ops.add(x[:, 0], x[:, 1])[:, None].expand_as(x), x)
        return ops.add(gated[:, 2], gated[:, 63])

    assert loops(native, 32, forward, rows) == pieces


def decode_step(backend, spec, dtype, streams, keys):
    """Returns a batch whose streams each see that many random keys, and its caches."""
    cache, batch = backend.new_cache(spec, streams * keys, dtype), Batch(keys)
    rows = torch.randn(streams * keys, spec.heads, spec.width)
    cache.write(torch.arange(len(rows), dtype=torch.int32), as_stored(rows, spec, dtype))
    for stream in range(streams):
        batch.add([0], keys - 1, [stream], 0)
    return batch, {spec: cache}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(
    ("streams", "threads", "pieces"),
    [
        (1, 1, [2]),
        (1, 8, [8, 2]),  # spans, and then their merging
        (1, 32, [32, 8]),  # two heads at a time
        (8, 16, [16]),  # Each thread has a whole group of heads.
        (9, 16, [72, 18]),
    ],
)
def test_attention_is_cut_to_suit_the_threads(native, dtype, streams, threads, pieces):
    spec = CacheSpec(2, 64)
    q, k, v = (torch.randn(streams, heads, 32) for heads in (16, 2, 2))
    step = decode_step(native, spec, dtype, streams, 1024)
    _storing, *rest = loops(native, threads, lambda ops: ops.attention(q, k, v, spec, 0.3), *step)
    assert rest == pieces


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("threads", "pieces"), [(1, [1]), (8, [8, 2]), (32, [12, 3])])
def test_latent_attention_is_cut_to_suit_the_threads(native, dtype, threads, pieces):
    spec, q = CacheSpec(1, 48, shared_by_heads=True, tail=16), torch.randn(1, 20, 48)
    step = decode_step(native, spec, dtype, 1, 1024)
    assert (
        loops(native, threads, lambda ops: ops.latent_attention(q, spec, 32, 0.1, None), *step)
        == pieces
    )


def test_each_piece_goes_to_the_core_that_is_free_first():
    assert [busiest([3, 1, 1, 2], cores) for cores in (1, 2, 64)] == [7, 4, 3]
