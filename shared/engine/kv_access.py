"""Reads and writes the contents of KV blocks for a transfer, on whichever ranks hold them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.shared.engine.executor import Executor
from baton.shared.kv.pool import BlockTable
from baton.shared.kv.sharded_store import ShardedStore
from baton.shared.kv.store import cache_format, token_bytes
from baton.shared.ops.batch import slots_of
from baton.shared.torch_threads import limit_torch_threads

T = TypeVar("T")


class KVAccess:
    """The KV cache as bytes, in the form that `KVStore` describes, whatever the worker's layout."""

    def __init__(self, executor: Executor, release: Callable[[BlockTable], None]) -> None:
        self._store = store = executor.driver.store
        self.token_bytes = token_bytes(executor.caches, store.dtype)
        self.format = cache_format(executor.caches, store.dtype)
        self._executor = executor
        self._release = release
        threads = executor.driver.model.backend.torch_threads
        self._thread = ThreadPoolExecutor(1, "kv", limit_torch_threads, (threads,))
        followers = executor.followers
        self._sharded = followers and ShardedStore(
            store, executor.caches, executor.layout, followers.kv
        )

    async def read(self, table: BlockTable, start: int, end: int) -> memoryview:
        """Returns the KV cache of the positions from `start` up to `end`."""
        slots = slots_of(table.blocks, table.block_size, start, end)
        if not self._sharded:
            return self._store.read(slots)
        work = partial(self._sharded.read, table.replica, slots)
        return await self._holding(table.share(start, end), work)

    async def write(self, table: BlockTable, start: int, end: int, data: memoryview) -> None:
        """Stores `data` as the KV cache of the positions from `start` up to `end`."""
        slots = slots_of(table.blocks, table.block_size, start, end)
        if not self._sharded:
            return self._store.write(slots, data)
        work = partial(self._sharded.write, table.replica, slots, data)
        return await self._holding(table.share(start, end), work)

    async def _holding(self, blocks: BlockTable, work: Callable[[], T]) -> T:
        """Runs `work` on the KV thread, and releases `blocks` when it has finished. Ranks finish
        what they were asked even if the request is cancelled, so the blocks must stay held until
        then."""

        def guarded() -> T:
            with self._executor.guard():
                return work()

        done = asyncio.get_running_loop().run_in_executor(self._thread, guarded)
        done.add_done_callback(lambda _: self._release(blocks))
        return await asyncio.shield(done)

    def close(self) -> None:
        """Waits for reads and writes that have begun, and ends the thread."""
        self._thread.shutdown()
