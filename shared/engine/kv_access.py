"""Reads and writes the contents of KV blocks for a transfer, on whichever ranks hold them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from baton.shared.engine.executor import Executor
from baton.shared.kv.layout import StoreLayout
from baton.shared.kv.pool import BlockTable
from baton.shared.kv.sharded_store import ShardedStore
from baton.shared.kv.store import KVStore, cache_format
from baton.shared.ops.batch import slots_of
from baton.shared.torch_threads import limit_torch_threads

T = TypeVar("T")


class _Part(NamedTuple):
    """One of the stores that every rank has."""

    local: KVStore
    sharded: ShardedStore | None
    row_bytes: int  # over all ranks
    whole: StoreLayout

    def read(self, replica: int, slots: list[int]) -> memoryview:
        return self.sharded.read(replica, slots) if self.sharded else self.local.read(slots)

    def write(self, replica: int, slots: list[int], data: memoryview) -> None:
        self.sharded.write(replica, slots, data) if self.sharded else self.local.write(slots, data)


class KVAccess:
    """The KV cache as bytes, in the form that `KVStore` describes, whatever the worker's layout.

    Its rows are a table's positions or, with `of_state`, the rows of its state. Copies run on a
    thread of their own, because on the event loop they would delay the streams' tokens.
    """

    def __init__(self, executor: Executor, release: Callable[[BlockTable], None]) -> None:
        memory, followers = executor.memory, executor.followers
        self._parts: list[_Part] = []
        formats = []
        pairs = zip(executor.driver.stores, memory.stores, strict=True)
        for number, (store, whole) in enumerate(pairs):
            sharded = followers and ShardedStore(
                store, number, whole.caches, executor.layout, followers.kv
            )
            self._parts.append(_Part(store, sharded or None, whole.row_bytes, whole))
            layers = memory.state_rows(1) if number else 1
            formats.append(cache_format([*whole.caches] * layers, whole.dtype))
        self.format = "; states of ".join(formats)
        self.rate = memory.rate
        self.largest_row = max(part.row_bytes for part in self._parts)
        self._executor = executor
        self.release = release
        self._holds = 0
        threads = executor.driver.model.backend.torch_threads
        self._thread = ThreadPoolExecutor(1, "kv", limit_torch_threads, (threads,))

    @property
    def holds_blocks(self) -> bool:
        """Whether a copy is holding blocks for itself. It may outlive its request."""
        return self._holds > 0

    def row_bytes(self, of_state: bool = False) -> int:
        return self._parts[of_state].row_bytes

    async def read(
        self, table: BlockTable, start: int, end: int, of_state: bool = False
    ) -> memoryview:
        """Returns the rows from `start` up to `end`."""
        slots = _slots(table, start, end, of_state)
        work = partial(self._parts[of_state].read, table.replica, slots)
        return await self._holding(_held(table, start, end, of_state), work)

    async def read_slots(self, replica: int, slots: list[int], of_state: bool) -> memoryview:
        """Returns rows that the caller holds."""
        return await self._on_thread(partial(self._parts[of_state].read, replica, slots))

    def without_first(self, rows: int, data: memoryview, of_state: bool) -> memoryview:
        return self._parts[of_state].whole.without_first(rows, data) if rows else data

    async def write(
        self, table: BlockTable, start: int, end: int, data: memoryview, of_state: bool = False
    ) -> None:
        """Stores `data` as the rows from `start` up to `end`."""
        slots = _slots(table, start, end, of_state)
        work = partial(self._parts[of_state].write, table.replica, slots, data)
        return await self._holding(_held(table, start, end, of_state), work)

    async def _holding(self, blocks: BlockTable, work: Callable[[], T]) -> T:
        """Runs `work` on the KV thread, and releases `blocks` when it has finished. A copy goes
        on even if its request is cancelled, so the blocks must stay held until then."""

        def finish(done: "asyncio.Future[T]") -> None:
            self._holds -= 1
            self.release(blocks)
            if not done.cancelled():
                done.exception()  # If the caller has left, asyncio would log it as forgotten.

        done = self._on_thread(work)
        self._holds += 1
        done.add_done_callback(finish)
        return await asyncio.shield(done)

    def _on_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        def guarded() -> T:
            with self._executor.guard():
                return work()

        return asyncio.get_running_loop().run_in_executor(self._thread, guarded)

    def close(self) -> None:
        """Waits for reads and writes that have begun, and ends the thread."""
        self._thread.shutdown()


def _slots(table: BlockTable, start: int, end: int, of_state: bool) -> list[int]:
    if of_state:
        return table.state_slots(start, end)
    return slots_of(table.blocks, table.block_size, start, end)


def _held(table: BlockTable, start: int, end: int, of_state: bool) -> BlockTable:
    """Returns a table that holds those rows. Any share of a table holds its state."""
    return table.share(0, 0) if of_state else table.share(start, end)
