"""One rank's KV storage for every layer, and its contents as bytes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from baton.shared.ops.interface import Backend, Cache, CacheSpec


def token_bytes(specs: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    return sum(spec.heads * spec.width for spec in specs) * dtype.itemsize


def cache_format(specs: Sequence[CacheSpec], dtype: torch.dtype) -> str:
    shapes = [f"{spec.heads}x{spec.width}" for spec in specs]
    counts = (f"{shapes.count(shape)} of {shape}" for shape in dict.fromkeys(shapes))
    return f"{', '.join(counts)} in {str(dtype).removeprefix('torch.')}"


class KVStore:
    """As bytes, a range of tokens is each cache's [tokens, heads, width] in turn. That form says
    nothing of blocks or of a back end's layout."""

    def __init__(
        self, backend: Backend, specs: Sequence[CacheSpec], slots: int, dtype: torch.dtype
    ) -> None:
        self.caches = {spec: backend.new_cache(spec, slots, dtype) for spec in specs}
        self.token_bytes = token_bytes(specs, dtype)
        self.dtype = dtype

    def read(self, slots: Sequence[int]) -> bytearray:
        data = bytearray(len(slots) * self.token_bytes)
        for cache, indices, rows in self._pieces(slots, memoryview(data)):
            cache.read(indices, rows)
        return data

    def write(self, slots: Sequence[int], data: memoryview) -> None:
        for cache, indices, rows in self._pieces(slots, data):
            cache.write(indices, rows)

    def _pieces(
        self, slots: Sequence[int], data: memoryview
    ) -> Iterator[tuple[Cache, Tensor, Tensor]]:
        indices = torch.tensor(slots, dtype=torch.int32)
        sizes = [len(slots) * spec.heads * spec.width for spec in self.caches]
        pieces = torch.frombuffer(data, dtype=self.dtype).split(sizes)
        for (spec, cache), piece in zip(self.caches.items(), pieces, strict=True):
            yield cache, indices, piece.view(len(slots), spec.heads, spec.width)
