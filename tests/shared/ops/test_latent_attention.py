import pytest
import torch

from baton.shared.ops.batch import Batch
from baton.shared.ops.interface import CacheSpec
from tests.support.kernels import REFERENCE, as_stored, run

LENGTH, QUERIES = 301, 9


def attend(backend, q, keys, dtype, selection):
    spec = CacheSpec(1, keys.shape[1], shared_by_heads=True, tail=16)
    cache, batch = backend.new_cache(spec, LENGTH, dtype), Batch(LENGTH)
    cache.write(torch.arange(LENGTH - QUERIES), as_stored(keys[:-QUERIES, None], spec, dtype))
    batch.add([0] * QUERIES, LENGTH - QUERIES, [0], 0)

    def forward(ops):
        ops.store(keys[-QUERIES:], spec)
        return ops.latent_attention(q, spec, keys.shape[1] - 16, 0.1, selection)

    return run(backend, forward, batch, {spec: cache})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("heads", "width"), [(1, 32), (20, 80), (128, 576)])
def test_dense_and_sparse_agree_with_torch(native, dtype, heads, width):
    case = torch.randn(QUERIES, heads, width), torch.randn(LENGTH, width), dtype
    positions = torch.arange(LENGTH, dtype=torch.int32)
    everything = positions.masked_fill(positions > positions[-QUERIES:, None], -1)
    some = torch.stack([torch.randperm(290)[:135].sort().values for _ in range(QUERIES)]).int()
    limit = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.int8: 0.1}[dtype]
    for selection in (None, some):
        got, expected = attend(native, *case, selection), attend(REFERENCE, *case, selection)
        torch.testing.assert_close(got, expected, atol=limit, rtol=limit)
    assert torch.equal(attend(native, *case, everything), attend(native, *case, None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_threads_that_divide_a_tokens_heads_change_no_bit(native, dtype):
    case = torch.randn(QUERIES, 70, 48), torch.randn(LENGTH, 48), dtype, None
    whole = attend(native, *case)
    for threads in (16, 64):
        native.set_threads(threads)
        assert torch.equal(attend(native, *case), whole)
