import itertools

import pytest
import torch

from baton.shared.ops.batch import Batch, slots_of
from baton.shared.ops.interface import CacheSpec
from tests.support.kernels import REFERENCE, run

DTYPES = [torch.float32, torch.bfloat16]
LENGTH = 530  # more than two spans


def attend(backend, q, k, v, dtype, block_size, cuts):
    """The sequence in chunks, in shuffled blocks of a cache that holds another's leftovers."""
    spec = CacheSpec(k.shape[1], 2 * k.shape[2])
    blocks = torch.randperm(len(q) // block_size + 3).tolist()
    slots = torch.arange(len(blocks) * block_size, dtype=torch.int32)
    cache = backend.new_cache(spec, len(slots), dtype)
    cache.write(slots, 100 * torch.randn(len(slots), spec.heads, spec.width).to(dtype))

    def chunk(start, end):
        batch, rows = Batch(block_size), slice(start, end)
        batch.add([0] * (end - start), start, blocks, 0)
        forward = lambda ops: ops.attention(q[rows], k[rows], v[rows], spec, 0.3)  # noqa: E731
        return run(backend, forward, batch, {spec: cache})

    out = torch.cat([chunk(*ends) for ends in itertools.pairwise([0, *cuts, len(q)])])
    stored = torch.empty(len(q), spec.heads, spec.width, dtype=dtype)
    cache.read(torch.tensor(slots_of(blocks, block_size, 0, len(q)), dtype=torch.int32), stored)
    assert torch.equal(stored, torch.cat((k, v), -1).to(dtype))
    return out


def random_heads(heads, kv_heads, dim):
    return [torch.randn(LENGTH, count, dim) for count in (heads, kv_heads, kv_heads)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(4, 2, 64), (9, 3, 16), (2, 2, 80), (8, 1, 128)])
def test_attention_agrees_with_torch(native, dtype, shape):
    heads = random_heads(*shape)
    got, expected = (attend(each, *heads, dtype, 16, [300]) for each in (native, REFERENCE))
    limit = 2e-5 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(got, expected, atol=limit, rtol=limit)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [16, 48, 64])
def test_whole_pages_are_copied_as_single_slots_are(native, dtype, dim):
    cache, rows = native.new_cache(CacheSpec(3, 2 * dim), 64, dtype), torch.randn(55, 3, 2 * dim)
    slots, rows = torch.arange(5, 60, dtype=torch.int32), rows.to(dtype)
    cache.write(slots, rows)
    cache.read(slots.flip(0), backwards := torch.empty_like(rows))
    assert torch.equal(backwards.flip(0), rows)


@pytest.mark.parametrize("dtype", DTYPES)
def test_chunks_and_blocks_change_no_bit(native, dtype):
    heads = random_heads(6, 2, 48)
    whole = attend(native, *heads, dtype, 16, [])
    for block_size, cuts in [
        (1, [1, 2]),
        (7, [255, 256, 257]),
        (24, [17]),
        (128, range(500, LENGTH)),
    ]:
        assert torch.equal(attend(native, *heads, dtype, block_size, cuts), whole)


def test_threads_that_divide_a_lone_tokens_heads_change_no_bit(native):
    heads = [each[:40] for each in random_heads(14, 2, 32)]
    whole = attend(native, *heads, torch.bfloat16, 16, [])
    for threads in (1, 4, 32):
        native.set_threads(threads)
        assert torch.equal(attend(native, *heads, torch.bfloat16, 16, [37, 39]), whole)
