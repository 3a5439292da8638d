import itertools

import pytest
import torch

from baton.shared.ops.batch import Batch, WindowBlocks, slots_of
from baton.shared.ops.interface import CacheSpec
from tests.support.kernels import REFERENCE, as_stored, run

DTYPES = [torch.float32, torch.bfloat16, torch.int8]
LIMITS = dict(zip(DTYPES, (2e-5, 3e-2, 0.15), strict=True))
LENGTH = 530  # more than two spans


def attend(backend, q, k, v, dtype, block_size, cuts, window=0, sinks=None):
    """The sequence in chunks, in shuffled blocks of a cache that holds another's leftovers."""
    spec = CacheSpec(k.shape[1], 2 * k.shape[2], window=window)
    blocks = torch.randperm(len(q) // block_size + 3).tolist()
    slots = torch.arange(len(blocks) * block_size, dtype=torch.int32)
    cache = backend.new_cache(spec, len(slots), dtype)
    cache.write(
        slots, as_stored(100 * torch.randn(len(slots), spec.heads, spec.width), spec, dtype)
    )

    def chunk(start, end):
        batch, rows = Batch(block_size), slice(start, end)
        batch.add([0] * (end - start), start, blocks, 0, window=WindowBlocks(0, blocks))
        forward = lambda ops: ops.attention(q[rows], k[rows], v[rows], spec, 0.3, sinks)  # noqa: E731
        return run(backend, forward, batch, {spec: cache})

    out = torch.cat([chunk(*ends) for ends in itertools.pairwise([0, *cuts, len(q)])])
    stored = torch.empty(len(q), spec.heads, spec.stored_width(dtype), dtype=dtype)
    cache.read(torch.tensor(slots_of(blocks, block_size, 0, len(q)), dtype=torch.int32), stored)
    assert torch.equal(stored, as_stored(torch.cat((k, v), -1), spec, dtype))
    return out


def random_heads(heads, kv_heads, dim):
    return [torch.randn(LENGTH, count, dim) for count in (heads, kv_heads, kv_heads)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "window"), [((4, 2, 64), 0), ((9, 3, 16), 100), ((2, 2, 80), 0), ((8, 1, 128), 300)]
)
def test_attention_agrees_with_torch(native, dtype, shape, window):
    case = (
        *random_heads(*shape),
        dtype,
        16,
        [300],
        window,
        torch.randn(shape[0]) if window else None,
    )
    got, expected = attend(native, *case), attend(REFERENCE, *case)
    torch.testing.assert_close(got, expected, atol=LIMITS[dtype], rtol=LIMITS[dtype])
    assert (got - expected).abs().mean() < LIMITS[dtype] / 10


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [16, 48, 64])
def test_whole_pages_are_copied_as_single_slots_are(native, dtype, dim):
    spec, slots = CacheSpec(3, 2 * dim), torch.arange(5, 60, dtype=torch.int32)
    cache, rows = (
        native.new_cache(spec, 64, dtype),
        as_stored(torch.randn(55, 3, 2 * dim), spec, dtype),
    )
    cache.write(slots, rows)
    cache.read(slots.flip(0), backwards := torch.empty_like(rows))
    assert torch.equal(backwards.flip(0), rows)
    cache.read(slots, backwards)
    assert torch.equal(backwards, rows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 70])
def test_chunks_and_blocks_change_no_bit(native, dtype, window):
    heads = random_heads(6, 2, 48)
    whole = attend(native, *heads, dtype, 16, [], window)
    for block_size, cuts in [
        (1, [1, 2]),
        (7, [255, 256, 257]),
        (24, [17]),
        (128, range(500, LENGTH)),
    ]:
        assert torch.equal(attend(native, *heads, dtype, block_size, cuts, window), whole)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_threads_that_divide_a_lone_tokens_spans_change_no_bit(native, dtype):
    heads, sinks = random_heads(7, 1, 32), torch.randn(7)
    whole = attend(native, *heads, dtype, 16, [], sinks=sinks)
    for threads in (1, 4, 32):
        native.set_threads(threads)
        assert torch.equal(attend(native, *heads, dtype, 16, [527, 529], sinks=sinks), whole)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 70])
def test_a_batch_without_rows_leaves_the_cache_alone(native, dtype, window):
    spec, heads = CacheSpec(2, 96, window=window), random_heads(6, 2, 48)
    cache = native.new_cache(spec, 32, dtype)
    before = cache.storage.fill_(1).clone()
    program = native.prepare(lambda ops: ops.attention(*heads, spec, 0.3), {spec: cache}, 4)
    assert program(Batch(16)).shape == (0, 6, 48)
    assert torch.equal(cache.storage, before)
