"""KV storage as plain rows, for the PyTorch back end and for caches that the heads share."""

import torch
from torch import Tensor

from baton.shared.ops.interface import Cache, CacheSpec
from baton.shared.ops.memory import lazy_zeros


class RowCache(Cache):
    """A cache whose `storage` is [slots, heads, width]."""

    def __init__(
        self, spec: CacheSpec, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        shape = slots, spec.heads, spec.stored_width(dtype)
        if device.type == "cpu":
            self.storage = lazy_zeros(*shape, dtype=dtype)
        else:
            self.storage = torch.empty(shape, dtype=dtype, device=device)

    def read(self, slots: Tensor, rows: Tensor) -> None:
        rows.copy_(self.storage[slots])

    def write(self, slots: Tensor, rows: Tensor) -> None:
        self.storage[slots] = rows.to(self.storage)
