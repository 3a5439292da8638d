"""The bounds on the memory of recurrent states."""

import pytest

from baton.shared.errors import SetupError
from baton.shared.kv.pool import BlockHashes, BlockPool
from baton.shared.kv.recurrent import RecurrentPool
from baton.shared.kv.sizing import Footprint, size_pool
from baton.shared.options import CacheOptions

STATE = 66 * 10**6  # Qwen3.6-35B-A3B's


def run(pool, prompt, generated):
    tokens = prompt + list(range(generated))
    hashes = BlockHashes(tokens, "")
    table, computed = pool.reserve(hashes, len(prompt)), 0
    for end in range(len(prompt), len(tokens)):
        table.grow(end)
        table.state_segments(computed, end - computed, drafts=0)
        table.publish(hashes, computed := end)
    table.release()
    return hashes


def new_pool(idle_states):
    return RecurrentPool(1000, 16, 1000, 0, 0, BlockPool(100, 1, idle_states))


def test_a_long_answer_leaves_only_its_latest_state_beside_the_prompts():
    pool = new_pool(idle_states=50)
    hashes = run(pool, [1] * 100, generated=1000)
    assert (pool.states.occupied, pool.usage) == (2, 0)
    assert [pool.cached_tokens(hashes, length) for length in (100, 1000, 1100)] == [80, 80, 1024]


@pytest.mark.parametrize("generated", range(120, 300, 7))
def test_an_answer_that_is_sent_back_whole_finds_a_state_near_its_end(generated):
    pool, length = new_pool(idle_states=50), 136 + generated
    assert length - pool.cached_tokens(run(pool, [1] * 136, generated), length) <= 152


def test_the_least_recently_used_states_make_way():
    pool = new_pool(idle_states=3)
    hashes = [run(pool, [number] * 100, generated=2) for number in range(10)]
    assert [pool.cached_tokens(each, 100) for each in hashes] == [0] * 7 + [80] * 3
    assert pool.states.occupied == 3


@pytest.mark.parametrize("gibibytes", [24, 64, 1536])
def test_blocks_and_states_fit_the_memory_together(gibibytes):
    model = Footprint(gibibytes << 30, True, 20 * 10**9, 20_480, 262_144, state_bytes=STATE)
    size = size_pool(options := CacheOptions(), model)
    spare = model.memory * options.memory_fraction - model.weight_bytes
    assert size.slots * model.token_bytes + size.states * STATE <= spare
    assert 2 <= size.idle_states <= size.states // 2
    assert size.idle_limit * 16 * model.token_bytes + size.idle_states * STATE < spare / 3


def test_too_little_room_for_the_states_is_named():
    model = Footprint(10**9, True, 8 * 10**8, 20_480, 4096, state_bytes=STATE)
    with pytest.raises(SetupError, match=r"KV pool at least 0\.26 GB"):
        size_pool(CacheOptions(), model)
