"""The prefix cache on disk. It is a `KVSource` for a prompt, and saves what a sequence computes.

Blocks are copied out and written on threads, so no step waits for the disk.
"""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from baton.shared.engine.kv_access import KVAccess
from baton.shared.engine.kv_source import KVUnavailableError, Loaded
from baton.shared.engine.metrics import Metrics
from baton.shared.engine.sequence import Sequence
from baton.shared.engine.tokens import Tokens
from baton.shared.kv.entries import Entries, Entry, Found
from baton.shared.kv.entry_folder import DamagedEntryError, EntryFolder
from baton.shared.kv.pool import BlockPool, BlockTable, Salt, checkpoint_of
from baton.shared.ops.batch import slots_of
from baton.shared.parallel.heartbeat import RankLostError

PIECE_BYTES = 8 << 20  # It is part of the stored format.
SLOW_WRITE_SECONDS = 0.25  # A slower write is given up if requests are waiting for blocks.
FLUSH_SECONDS = 5.0


class _Piece(NamedTuple):
    rows: range
    of_state: bool


class _Job(NamedTuple):
    """Entries to write. The tables hold their rows until then."""

    entries: list[Entry]
    blocks: BlockTable  # from the one that has the first entry's first token
    state: BlockTable | None
    replaces: bool  # whether entries that exist are written again


class DiskCache:
    def __init__(
        self,
        folder: EntryFolder,
        fingerprint: bytes,
        pool: BlockPool,
        kv: KVAccess,
        metrics: Metrics,
        is_crowded: Callable[[], bool],
    ) -> None:
        """`pool` is any replica's. `is_crowded` says whether requests are waiting for blocks."""
        self.pool = pool
        self._folder, self.fingerprint = folder, fingerprint
        self._kv, self._metrics, self._is_crowded = kv, metrics, is_crowded
        self._jobs: deque[_Job] = deque()
        self._saving: asyncio.Task[None] | None = None
        self._readers = ThreadPoolExecutor(2, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")

    async def look_up(self, tokens: Tokens | list[int], length: int, salt: Salt) -> "DiskPrefix":
        """Finds how much of a prompt the disk has. The first `length` tokens are the prompt."""
        entries = Entries(tokens, salt, self.fingerprint, self.pool)
        found = await asyncio.wrap_future(self._readers.submit(entries.find, self._folder, length))
        return DiskPrefix(self, entries, found, length)

    async def read(self, entry: Entry, table: BlockTable, first_token: int, first_row: int) -> None:
        """Fills a table with an entry, from that token and that row of the state on."""
        pieces = self._pieces(entry)
        sizes = [len(rows) * self._kv.row_bytes(of_state) for rows, of_state in pieces]
        contents = self._folder.read(entry.key, sizes)
        for rows, of_state in pieces:
            try:
                data = await asyncio.wrap_future(self._readers.submit(contents.__next__))
            except DamagedEntryError as error:
                raise KVUnavailableError(str(error)) from None
            if (start := max(rows.start, first_row if of_state else first_token)) < rows.stop:
                data = self._kv.without_first(start - rows.start, data, of_state)
                await self._kv.write(table, start, rows.stop, data, of_state)

    def count_loaded(self, tokens: int) -> None:
        self._metrics.disk_loaded_tokens.inc(tokens)

    def save(
        self, entries: list[Entry], table: BlockTable, state: BlockTable | None, replaces: bool
    ) -> None:
        blocks = table.share_blocks(entries[0].tokens.start, entries[-1].tokens.stop)
        self._jobs.append(_Job(entries, blocks, state, replaces))
        if not self._saving or self._saving.done():
            self._saving = asyncio.create_task(self._save_all(), context=contextvars.Context())

    @property
    def holds_blocks(self) -> bool:
        return bool(self._jobs)

    async def flush(self) -> None:
        """Gives what is queued a little time to be written."""
        if self._saving:
            await asyncio.wait([self._saving], timeout=FLUSH_SECONDS)

    async def clear(self) -> None:
        await self.flush()
        await asyncio.wrap_future(self._writer.submit(self._folder.clear))

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)

    async def _save_all(self) -> None:
        try:
            while self._jobs:
                job = self._jobs[0]
                for entry in job.entries:
                    if not await self._save_entry(entry, job):
                        return
                self._release(self._jobs.popleft())
        except (TimeoutError, RankLostError):  # The engine reports a lost rank itself.
            pass
        finally:
            while self._jobs:
                self._release(self._jobs.popleft())

    async def _save_entry(self, entry: Entry, job: _Job) -> bool:
        exists = partial(self._folder.touch, entry.key, entry.used_ns)
        if not job.replaces and await self._on_writer(exists):
            return True
        size, contents = job.blocks.block_size, []
        skipped = job.entries[0].tokens.start // size * size
        for rows, of_state in self._pieces(entry):
            if job.state and of_state:
                slots = job.state.state_slots(rows.start, rows.stop)
            else:
                slots = slots_of(job.blocks.blocks, size, rows.start - skipped, rows.stop - skipped)
            contents.append(await self._kv.read_slots(job.blocks.replica, slots, of_state))
        written = await self._on_writer(
            lambda: self._folder.write(entry.key, contents, entry.used_ns)
        )
        self._metrics.disk_written_bytes.inc(sum(map(len, contents)) * written)
        return written

    async def _on_writer(self, work: Callable[[], bool]) -> bool:
        """Runs `work` on the writer's thread. It raises `TimeoutError` rather than let a slow disk
        keep blocks from a request."""
        done = asyncio.wrap_future(self._writer.submit(work))
        while not (await asyncio.wait([done], timeout=SLOW_WRITE_SECONDS))[0]:
            if self._is_crowded():
                raise TimeoutError
        return done.result()

    def _release(self, job: _Job) -> None:
        for table in filter(None, (job.blocks, job.state)):
            self._kv.release(table)

    def _pieces(self, entry: Entry) -> list[_Piece]:
        pieces = []
        for rows, of_state in ((entry.tokens, False), (entry.state, True)):
            if rows and (row_bytes := self._kv.row_bytes(of_state)):
                most = 1 << max(1, PIECE_BYTES // row_bytes).bit_length() - 1
                pieces += [
                    _Piece(rows[at : at + most], of_state) for at in range(0, len(rows), most)
                ]
        return pieces


class DiskPrefix:
    """Loads one sequence's cached prefix from the disk, and saves what the sequence computes."""

    def __init__(
        self, cache: DiskCache, entries: Entries, found: Found, prompt_length: int
    ) -> None:
        self.resume = found.resume
        self._cache, self._entries, self._prompt_length = cache, entries, prompt_length
        self._saved = found.chunked  # The chunks up to here are on the disk, or queued.
        # A crash seldom damages one entry alone, so after one, all later entries are written again.
        self._met_damage = False
        self.parting, self._places = self._plan_states(found)

    def _plan_states(self, found: Found) -> tuple[int, list[int]]:
        """Returns where the prompt parts from earlier ones, or 0, and the places at which state is
        saved. Those are that one and the checkpoint, unless other saved state is near."""
        grid, gap = self._cache.pool.state_grid, self._entries.chunk_tokens
        if (
            not grid
            or (checkpoint := checkpoint_of(self._prompt_length, grid)) < found.resume + gap
        ):
            return 0, []
        if found.resume + gap <= found.chunked <= checkpoint - gap:
            return found.chunked, [found.chunked, checkpoint]
        return 0, [checkpoint]

    async def keep_until(self, admitted: asyncio.Event) -> None:
        await admitted.wait()

    async def load(
        self, table: BlockTable, start: int, end: int, prompt_logprobs: int | None
    ) -> AsyncIterator[Loaded]:
        """Fills the positions up to `resume`. If the model has state, it reports progress only at
        the end, because a sequence cannot go on without the state."""
        end, has_state, began = self.resume, self._cache.pool.state_grid, time.monotonic()
        entries = self._entries.chunks(start, end) + [self._entries.resume(end)] * bool(has_state)
        for entry in entries:
            first_row = table.expect_state(start, end).start if entry.state else 0
            try:
                await self._cache.read(entry, table, start, first_row)
            except KVUnavailableError:
                self._saved, self._met_damage = entry.tokens.start, True
                self.parting, self._places = self._plan_states(Found(self._saved, start))
                raise
            if entry.state or not has_state:
                reached, now = entry.tokens.stop, time.monotonic()
                self._cache.count_loaded(reached - start)
                yield Loaded(reached, [], reached, now - began)
                start, began = reached, now

    def advanced(self, sequence: Sequence) -> None:
        """Saves what the sequence has newly computed or received."""
        table, computed = sequence.table, sequence.computed
        if sequence.awaits_kv or not table:
            return
        if chunks := self._entries.chunks(self._saved, computed):
            self._cache.save(chunks, table, None, self._met_damage)
            self._saved = chunks[-1].tokens.stop
        while self._places and self._places[0] <= computed:
            if state := table.state_at(position := self._places.pop(0), computed):
                self._cache.save([self._entries.resume(position)], table, state, self._met_damage)
