"""KV storage as plain rows, and its transfers through pinned memory."""

import contextlib
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from baton.shared.ops.interface import SCALE_BYTES, Cache, CacheSpec
from baton.shared.ops.memory import lazy_zeros


class TritonCache(Cache):
    """`storage` is [slots, heads, width]. The scales of int8 keys lie apart from it, so that keys
    stay aligned for wide loads. Under a rate they do not, because several slots share them.

    Transfers have a stream of their own, so they do not wait for the step that is running.
    """

    def __init__(
        self, spec: CacheSpec, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def zeros(width: int) -> Tensor:
            if device.type == "cpu":
                return lazy_zeros(slots, spec.heads, width, dtype=dtype)
            return torch.zeros(slots, spec.heads, width, dtype=dtype, device=device)

        self._spec = spec
        apart = dtype == torch.int8 and spec.holds_keys and spec.rate == 1
        self.storage = zeros(spec.width if apart else spec.stored_width(dtype))
        self._planes = [self.storage, zeros(SCALE_BYTES)] if apart else [self.storage]
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))  # for the zeros

    def split(self, count: int) -> list[Self]:
        parts = super().split(count)
        for number, part in enumerate(parts):
            part._planes = [plane.chunk(count)[number] for plane in self._planes]
        return parts

    def keys(self) -> tuple[Tensor, Tensor | None]:
        """Returns whole keys, [keys, heads, width], and any words of scales, [keys, heads, 1]."""
        spec, storage = self._spec, self.storage
        if spec.rate > 1:
            storage = storage[: len(storage) // spec.rate * spec.rate]
            storage = storage.view(-1, 1, spec.rate * storage.shape[2])
        if storage.dtype != torch.int8:
            return storage, None
        if not spec.holds_keys:
            return storage.view(torch.bfloat16), None
        width = sum(spec.parts)
        words = storage[..., width : width + SCALE_BYTES] if spec.rate > 1 else self._planes[1]
        return storage, words.view(torch.int32)

    def read(self, slots: Tensor, rows: Tensor) -> None:
        with self._transfer():
            own = self._placed(slots)
            found = torch.cat([plane[own] for plane in self._planes], dim=2)
            pinned = self._pinned(rows).copy_(found, non_blocking=True)
        rows.copy_(pinned)

    def write(self, slots: Tensor, rows: Tensor) -> None:
        with self._transfer():
            own, widths = self._placed(slots), [plane.shape[2] for plane in self._planes]
            for plane, part in zip(self._planes, self._placed(rows).split(widths, 2), strict=True):
                plane[own] = part

    def _pinned(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=self._stream is not None)

    def _placed(self, tensor: Tensor) -> Tensor:
        return self._pinned(tensor).copy_(tensor).to(self.storage.device, non_blocking=True)

    @contextlib.contextmanager
    def _transfer(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
