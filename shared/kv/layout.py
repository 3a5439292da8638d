"""Sorts what a model's layers remember into a rank's two stores.

The first store has a row for every token. The second has the state, which is the memory that does
not grow with the context: that of recurrent layers, or else the keys inside the layers' windows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from baton.shared.kv.store import by_shape, token_bytes
from baton.shared.ops.interface import CacheSpec, StateSpec


class StoreLayout(NamedTuple):
    caches: Sequence[CacheSpec]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return token_bytes(self.caches, self.dtype)

    def without_first(self, rows: int, data: memoryview) -> memoryview:
        """Drops the first rows from what a `KVStore` of these caches has read."""
        count, rest, kept = len(data) // self.row_bytes, np.frombuffer(data, np.uint8), []
        for group in by_shape(self.caches):
            own, rest = np.split(rest, [count * token_bytes(group, self.dtype)])
            kept.append(own.reshape(len(group), count, -1)[:, rows:])
        return np.concatenate(kept, axis=None).data


@dataclass(frozen=True)
class MemoryLayout:
    caches: Sequence[CacheSpec]
    recurrent: StateSpec | None
    dtype: torch.dtype

    @property
    def stores(self) -> list[StoreLayout]:
        """The tokens' store, and then the state's if the model has any."""
        tokens = StoreLayout([each for each in self.caches if not each.window], self.dtype)
        if self.recurrent:
            return [tokens, StoreLayout([self.recurrent.cache], torch.float32)]
        windowed = [each for each in self.caches if each.window]
        return [tokens, StoreLayout(windowed, self.dtype)] if windowed else [tokens]

    @property
    def window(self) -> int:
        """The longest window of any layer, or 0 if none is windowed."""
        return max(each.window for each in self.caches)

    @property
    def rate(self) -> int:
        """A block must be a multiple of this, so that it holds whole compressed keys."""
        return math.lcm(*(each.rate for each in self.caches))

    @property
    def token_bytes(self) -> int:
        return self.stores[0].row_bytes

    def state_rows(self, block_size: int) -> int:
        """Returns the rows in a block of the second store, which may be one recurrent state."""
        return self.recurrent.layers if self.recurrent else block_size

    def state_bytes(self, block_size: int) -> int:
        """Returns the bytes in a block of the second store."""
        return sum(self.state_rows(block_size) * store.row_bytes for store in self.stores[1:])
