"""Every layer's KV storage, and its contents as bytes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from baton.shared.kv.pool import BlockTable
from baton.shared.ops.batch import slots_of
from baton.shared.ops.interface import Backend, Cache, CacheSpec


def token_bytes(specs: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    return sum(spec.heads * spec.width for spec in specs) * dtype.itemsize


class KVStore:
    """As bytes, a range of tokens is each cache's [tokens, heads, width] in turn. That form says
    nothing of blocks or of a back end's layout."""

    def __init__(
        self, backend: Backend, specs: Sequence[CacheSpec], slots: int, dtype: torch.dtype
    ) -> None:
        self.caches = {spec: backend.new_cache(spec, slots, dtype) for spec in specs}
        self.token_bytes = token_bytes(specs, dtype)
        self._dtype = dtype

    @property
    def format(self) -> str:
        shapes = [f"{spec.heads}x{spec.width}" for spec in self.caches]
        counts = (f"{shapes.count(shape)} of {shape}" for shape in dict.fromkeys(shapes))
        return f"{', '.join(counts)} in {str(self._dtype).removeprefix('torch.')}"

    def read(self, table: BlockTable, start: int, end: int) -> bytearray:
        data = bytearray((end - start) * self.token_bytes)
        for cache, slots, rows in self._pieces(table, start, end, memoryview(data)):
            cache.read(slots, rows)
        return data

    def write(self, table: BlockTable, start: int, end: int, data: memoryview) -> None:
        for cache, slots, rows in self._pieces(table, start, end, data):
            cache.write(slots, rows)

    def _pieces(
        self, table: BlockTable, start: int, end: int, data: memoryview
    ) -> Iterator[tuple[Cache, Tensor, Tensor]]:
        slots = torch.tensor(
            slots_of(table.blocks, table.block_size, start, end), dtype=torch.int32
        )
        sizes = [len(slots) * spec.heads * spec.width for spec in self.caches]
        pieces = torch.frombuffer(data, dtype=self._dtype).split(sizes)
        for (spec, cache), piece in zip(self.caches.items(), pieces, strict=True):
            yield cache, slots, piece.view(len(slots), spec.heads, spec.width)
