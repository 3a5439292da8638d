"""The roles' indexers against a plain reference that takes one query token at a time."""

import random

import pytest
import torch

from baton.decode.indexer import Padding, padded_indexer
from baton.prefill.indexer import FlatIndexer
from baton.shared.ops.batch import Batch, slots_of
from baton.shared.ops.indexing import Indexers, IndexQueries
from baton.shared.ops.interface import CacheSpec
from tests.support.kernels import REFERENCE, as_stored, run

HEADS, WIDTH, PICKS, BLOCK = 20, 32, 8, 4
SPEC = CacheSpec(1, WIDTH, shared_by_heads=True)


def whole_numbers(*shape):
    """Their sums are exact in any order, and often tie."""
    return torch.randint(-2, 3, shape).float()


def reference(q, weights, keys):
    scores = (weights[:, None] * (q @ keys.T).relu()).sum(0).tolist()
    best = sorted(range(len(keys)), key=lambda position: (-scores[position], position))[:PICKS]
    return sorted(best) + [-1] * (PICKS - len(best))


def agrees(backend, requests, decodes=None, dtype=torch.float32):
    """`requests` are (query tokens, context including those). The first `decodes` are padded."""
    indexers = Indexers(decodes=padded_indexer, prompts=FlatIndexer(max_scores=100))
    batch = Batch(BLOCK, decodes=len(requests) if decodes is None else decodes, indexers=indexers)
    free = torch.randperm(sum(context // BLOCK + 1 for _, context in requests)).tolist()
    cache, seen = backend.new_cache(SPEC, BLOCK * len(free), dtype), []
    for count, context in requests:
        blocks = [free.pop() for _ in range(context // BLOCK + 1)]
        keys = whole_numbers(context, WIDTH)
        cache.write(torch.tensor(slots_of(blocks, BLOCK, 0, context)), keys[:, None])
        batch.add([0] * count, context - count, blocks, 0)
        seen += [keys[: context - count + j + 1] for j in range(count)]
    q, weights = whole_numbers(len(seen), HEADS, WIDTH), whole_numbers(len(seen), HEADS)
    got = run(backend, lambda ops: ops.select_keys(q, weights, SPEC, PICKS), batch, {SPEC: cache})
    return got.tolist() == list(map(reference, q, weights, seen))


def test_an_int8_cache_picks_nearly_the_same_keys(native):
    q, weights, keys = torch.randn(5, HEADS, WIDTH), torch.randn(5, HEADS), torch.randn(600, WIDTH)
    cache = native.new_cache(SPEC, len(keys), torch.int8)
    cache.write(torch.arange(len(keys)), as_stored(keys[:, None], SPEC, torch.int8))
    batch = Batch(len(keys), indexers=Indexers(decodes=padded_indexer, prompts=FlatIndexer()))
    batch.add([0] * 5, len(keys) - 5, [0], 0)
    got = run(native, lambda ops: ops.select_keys(q, weights, SPEC, PICKS), batch, {SPEC: cache})
    for row, picks in enumerate(got.tolist()):
        expected = reference(q[row], weights[row], keys[: len(keys) - 4 + row])
        assert len({*picks} & {*expected}) >= PICKS - 1


def ragged_batches():
    rng = random.Random(0)
    for _ in range(60):
        counts = [rng.randint(1, 4) for _ in range(rng.randint(1, 6))]
        yield [(count, rng.randint(count, 60)) for count in counts]


ONE_JOINS_TWOS = [(1, 40), (2, 50), (2, 33)]


@pytest.mark.parametrize(
    "requests", [ONE_JOINS_TWOS, [(1, 40), (3, 41), (2, 42)], [(1, 40), (3, 40)]]
)
def test_a_request_with_one_query_token_joins_longer_ones(native, requests):
    assert agrees(native, requests)
    assert agrees(REFERENCE, requests)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_padded_indexer_equals_the_reference_on_ragged_batches(native, dtype):
    for requests in ragged_batches():
        assert agrees(native, requests, dtype=dtype)
        assert agrees(REFERENCE, requests, dtype=dtype)


def test_both_checks_fail_if_the_head_weights_are_left_unpadded(native, monkeypatch):
    apply = Padding.apply

    def forget_weights(self, queries):
        padded = apply(self, queries)
        weights = torch.zeros_like(padded.weights)
        weights.flatten(0, 1)[: len(queries.weights)] = queries.weights
        return IndexQueries(padded.q, weights, padded.limits)

    monkeypatch.setattr(Padding, "apply", forget_weights)
    assert not agrees(native, ONE_JOINS_TWOS)
    assert not all(agrees(native, requests) for requests in ragged_batches())


def test_prompts_in_bounded_chunks_share_a_batch_with_streams(native):
    assert agrees(native, [(1, 40), (2, 9000), (30, 30), (25, 70)], decodes=2)
