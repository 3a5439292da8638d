"""Decides the size of the KV pool, and so how long a request may be."""

import logging
import math
from dataclasses import dataclass, replace

from baton.shared.errors import SetupError
from baton.shared.kv.windowed import Window
from baton.shared.options import CacheOptions

log = logging.getLogger(__name__)

# On a CPU other programs need memory too, and the prefix cache would fill a pool of any size. So
# the pools of a host's workers keep only a share of its spare memory while they are idle. The share
# is small of the first SMALL_HOST_BYTES, which may be all that a desktop has.
SMALL_HOST_BYTES = 32 << 30
SMALL_IDLE_SHARE, LARGE_IDLE_SHARE = 1 / 8, 1 / 3
CPU_POOL_BYTES = 4 << 30  # A worker's pool is at least this large, where memory allows.
# A sequence needs up to three states at once. Small states have a limit that no load reaches.
FEWEST_STATES, MOST_STATES = 4, 1 << 14
CPU_WINDOWS = 16  # A worker has room for at least so many whole windows, where memory allows.
LEAST_TOKEN_BYTES = 1024  # A model whose layers are all windowed still has tables and hashes.


@dataclass(frozen=True)
class Footprint:
    """One rank's memory, and what its model needs of it."""

    memory: int  # all of the device's, in bytes
    on_cpu: bool
    weight_bytes: int
    token_bytes: int
    context: int  # the model's own limit
    block_size: int = 16  # the model's default
    sharers: int = 1  # ranks that divide this memory
    state_bytes: int = 0  # of one state of all the recurrent layers, or a token of the windowed
    window: int = 0
    rate: int = 1  # The block size must be a multiple of it.


@dataclass(frozen=True)
class PoolSize:
    """The size of each replica's KV pool, and the longest request that it allows."""

    num_blocks: int
    block_size: int
    max_model_len: int
    idle_limit: int  # blocks kept for the prefix cache alone; 0 turns it off
    states: int = 0  # slots for the states of recurrent layers, or blocks of windowed ones
    idle_states: int = 0  # of those, the most that the prefix cache alone keeps

    @property
    def slots(self) -> int:
        return self.num_blocks * self.block_size


def size_pool(options: CacheOptions, model: Footprint) -> PoolSize:
    """Sizes the pool from the flags, or raises a `SetupError` that says which flag to change."""
    block_size = options.block_size or model.block_size
    if block_size % model.rate:
        raise SetupError(
            f"--block-size {block_size} is no multiple of {model.rate}, the number of tokens that "
            "this model compresses into one key. Leave the flag out."
        )
    context = options.max_model_len or model.context
    if context > model.context:
        raise SetupError(
            f"--max-model-len {context} is above the model's {model.context}. Lower it."
        )
    needed = math.ceil(context / block_size)
    block_bytes = block_size * (model.token_bytes or LEAST_TOKEN_BYTES)
    if options.pool_bytes and not options.num_blocks:
        options = replace(options, num_blocks=max(1, options.pool_bytes // block_bytes))
    allowed = int(model.memory * options.memory_fraction) // model.sharers
    each_state = model.state_bytes * (block_size if model.window else 1)
    window = min(Window(model.window, model.rate).most_blocks(block_size), needed)
    states, idle_states = _states(
        options, model, allowed - model.weight_bytes, each_state, window if model.window else 0
    )
    state_bytes = states * each_state
    affordable = (allowed - model.weight_bytes - state_bytes) // block_bytes
    if affordable < (options.num_blocks or 1):
        raise SetupError(
            f"The weights take {model.weight_bytes / 1e9:.2f} GB and the KV pool at least "
            f"{((options.num_blocks or 1) * block_bytes + state_bytes) / 1e9:.2f} GB, but "
            f"{'this worker' if model.sharers == 1 else 'each rank'} may use "
            f"{allowed / 1e9:.2f} GB. Try --quantization w8a8 or w4a8, a smaller pool, or a higher "
            "--gpu-memory-utilization."
        )
    host_block_bytes = block_bytes * model.sharers
    idle_bytes = _idle_bytes(affordable * host_block_bytes) / options.workers_on_host
    idle_bytes /= 2 if states else 1  # The states get the other half.
    idle_blocks = math.ceil(idle_bytes / host_block_bytes)
    least = max(needed, CPU_POOL_BYTES // host_block_bytes, 2 * idle_blocks)
    wanted = least if model.on_cpu else affordable
    num_blocks = options.num_blocks or min(wanted, affordable)
    if needed > num_blocks:
        if options.max_model_len:
            remedy = "num-gpu-blocks-override" if options.num_blocks else "gpu-memory-utilization"
            remedy = "kv-cache-memory-bytes" if options.pool_bytes else remedy
            raise SetupError(
                f"--max-model-len {context} needs {needed:,} blocks of {block_size} tokens, but "
                f"the pool has {num_blocks:,}. Lower it, or raise --{remedy}."
            )
        context = num_blocks * block_size
        log.info(
            "The KV pool limits a request to %d of the model's %d tokens", context, model.context
        )
    modest = model.on_cpu and not options.num_blocks
    idle_limit = idle_blocks if modest else num_blocks
    if not options.prefix_caching:
        idle_limit = idle_states = 0
    return PoolSize(num_blocks, block_size, context, idle_limit, states, idle_states)


def _states(
    options: CacheOptions, model: Footprint, spare: int, block_bytes: int, window: int
) -> tuple[int, int]:
    """Returns how many blocks of state there is room for, and how many of them may be idle. They
    are sized as the other blocks are, in at most half of a rank's `spare` bytes. A `window` takes
    so many of them, and a recurrent state one."""
    if not block_bytes:
        return 0, 0
    host_bytes, count = block_bytes * model.sharers, spare // 2 // block_bytes
    idle = math.ceil(_idle_bytes(spare * model.sharers) / options.workers_on_host / 2 / host_bytes)
    if model.on_cpu:
        count = min(count, max(CPU_POOL_BYTES // host_bytes, 2 * idle, CPU_WINDOWS * window))
    if window:  # While a hand-off brings one window, a sequence may hold another.
        count = max(min(count, options.num_blocks or count), 2 * window + 2)
    else:
        count = min(max(count, FEWEST_STATES), MOST_STATES)
    return count, min(max(idle, 2 * (window or 1)), count // 2) if model.on_cpu else count // 2


def _idle_bytes(spare: int) -> float:
    """Returns what all the idle prefix caches of a host may take, of the memory that the weights
    leave `spare`."""
    small = min(spare, SMALL_HOST_BYTES)
    return small * SMALL_IDLE_SHARE + (spare - small) * LARGE_IDLE_SHARE
