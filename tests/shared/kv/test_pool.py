import hashlib
import random
from dataclasses import replace

import pytest

from baton.shared.errors import SetupError
from baton.shared.kv.pool import BlockHashes, BlockPool, Salt
from baton.shared.kv.sizing import Footprint, size_pool
from baton.shared.options import CacheOptions


def fill(pool, tokens, salt=""):
    hashes = BlockHashes(tokens, salt)
    table = pool.reserve(hashes, len(tokens))
    table.publish(hashes, len(tokens))
    return table


def test_random_use_never_gives_a_block_the_wrong_contents():
    rng, pool = random.Random(0), BlockPool(24, 2, idle_limit=24)
    contents, held, hits = {}, [], 0
    for _ in range(3000):
        if held and rng.random() < 0.5:
            table, _ = held.pop(rng.randrange(len(held)))
            table.release()
            table.release()
        tokens = rng.choices([0, 1], k=rng.randint(1, 12))
        hashes = BlockHashes(tokens, "")
        if table := pool.reserve(hashes, len(tokens)):
            hits += table.cached_tokens
            for index in range(table.cached_tokens // 2, len(table.blocks)):
                contents[table.blocks[index]] = tokens[: 2 * index + 2]
            table.publish(hashes, len(tokens))
            held.append((table, tokens))
        for table, tokens in held:
            assert all(contents[b] == tokens[: 2 * i + 2] for i, b in enumerate(table.blocks))
        assert pool.available == 24 - len({block for table, _ in held for block in table.blocks})
    assert hits > 1000


def test_a_salt_separates_caches_and_the_last_token_is_never_a_hit():
    pool = BlockPool(16, 4, idle_limit=16)
    fill(pool, [1] * 8).release()
    assert fill(pool, [1] * 8, salt="other").cached_tokens == 0
    assert fill(pool, [1] * 8).cached_tokens == 4
    assert fill(pool, [1] * 9).cached_tokens == 8


def test_an_idle_cache_does_not_touch_the_whole_pool():
    pool, touched = BlockPool(1000, 4, idle_limit=10), set()
    for token in range(100):
        table = fill(pool, [token] * 8)
        touched.update(table.blocks)
        table.release()
    assert len(touched) <= 12


def test_a_salt_hashes_as_the_transfer_protocol_says():
    assert Salt("é").hash(b"ids") == hashlib.sha256("é".encode() + b"ids").digest()


def test_a_burst_leaves_only_the_limit_cached_and_trims_pack_it():
    pool = BlockPool(1000, 4, idle_limit=10)
    tables = [fill(pool, [token] * 8) for token in range(100)]
    held = tables.pop(60)
    contents = {block: token for token, table in enumerate(tables) for block in table.blocks}
    for table in tables:
        table.release()
    assert pool.occupied == 10 + 2
    while (trim := pool.trim(keep=10, most=16)).emptied:
        contents.update((target, contents[source]) for source, target in trim.moves)
        for start, end in trim.emptied:
            assert not set(range(start, end)) & set(held.blocks)
            contents = {b: token for b, token in contents.items() if not start <= b < end}
    assert pool.extent == len(contents) == 12
    assert fill(pool, [94] * 9).cached_tokens == 0
    assert [contents[block] for block in fill(pool, [99] * 9).blocks[:2]] == [98, 98]


def test_a_block_that_was_computed_again_replaces_its_idle_copy():
    pool, hashes = BlockPool(16, 4, idle_limit=16), BlockHashes([1] * 9, "")
    for _ in range(2):
        (table := pool.reserve(hashes, 9, reusable=0)).publish(hashes, 8)
        assert (pool.occupied, pool.find(hashes.of(0, pool))) == (3, table.blocks[0])
        table.release()


R1 = Footprint(1536 << 30, True, 44 * 10**9, 70_272, 163_840, sharers=16)
GRANITE = Footprint(24 << 30, True, 15 * 10**8, 49_152, 131_072)


@pytest.mark.parametrize(
    ("model", "workers", "thousand_tokens"),
    [(R1, 1, 224), (R1, 2, 112), (GRANITE, 2, 27), (replace(GRANITE, memory=8 << 30), 2, 7)],
)
def test_the_default_prefix_cache_grows_with_the_machine(model, workers, thousand_tokens):
    size = size_pool(CacheOptions(workers_on_host=workers), model)
    assert size.idle_limit * size.block_size // 1000 == thousand_tokens
    assert size.num_blocks >= 2 * size.idle_limit


MODEL = Footprint(memory=10_000, on_cpu=True, weight_bytes=1000, token_bytes=10, context=4096)


def test_the_context_shrinks_to_what_memory_holds():
    size = size_pool(CacheOptions(), MODEL)
    assert (size.num_blocks, size.max_model_len) == (50, 800)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (CacheOptions(max_model_len=5000), "above the model's 4096"),
        (CacheOptions(max_model_len=100, num_blocks=3), "needs 7 blocks of 16 tokens, .* has 3"),
        (CacheOptions(memory_fraction=0.1), "--quantization w8a8"),
    ],
)
def test_a_pool_that_cannot_work_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        size_pool(options, MODEL)
