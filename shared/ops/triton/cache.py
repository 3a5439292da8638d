"""KV storage as plain rows, and its transfers through pinned memory."""

import contextlib
import math
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from baton.shared.ops.interface import SCALE_BYTES, Cache, CacheSpec
from baton.shared.ops.memory import lazy_zeros

_Index = tuple[Tensor, int, Tensor]


class TritonCache(Cache):
    """`storage` is [slots, heads, width]. The scales of int8 keys lie apart from it, so that keys
    stay aligned for wide loads. Under a rate, a row of both is then a whole group's, and each of
    its slots stands for an equal share of their bytes.

    Transfers have a stream of their own, so they do not wait for the step that is running.
    """

    def __init__(
        self, spec: CacheSpec, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        apart, stored = dtype == torch.int8 and spec.holds_keys, spec.stored_width(dtype)
        self._spec, self._together = spec, spec.rate if apart else 1  # slots in a row

        def zeros(width: int) -> Tensor:
            shape = math.ceil(slots / self._together), spec.heads, self._together * width
            if device.type == "cpu":
                return lazy_zeros(*shape, dtype=dtype)
            return torch.zeros(shape, dtype=dtype, device=device)

        self.storage = zeros(spec.width if apart else stored)
        self._planes = [self.storage, zeros(stored - spec.width)] if apart else [self.storage]
        self._stream = None
        if device.type == "cuda":
            # Torch deals streams out of a pool for each priority. One of the usual priority may be
            # the very stream that is capturing a graph, or that NCCL waits on.
            self._stream = torch.cuda.Stream(device, priority=-1)
            self._stream.wait_stream(torch.cuda.current_stream(device))  # for the zeros

    def split(self, count: int) -> list[Self]:
        parts = super().split(count)
        for number, part in enumerate(parts):
            part._planes = [plane.chunk(count)[number] for plane in self._planes]
        return parts

    def keys(self) -> tuple[Tensor, Tensor | None]:
        """Returns whole keys, [keys, heads, width], and any words of scales, [keys, heads, 1]."""
        spec, storage = self._spec, self.storage
        if len(self._planes) > 1:
            return storage, self._planes[1][..., :SCALE_BYTES].view(torch.int32)
        if spec.rate > 1:
            storage = storage[: len(storage) // spec.rate * spec.rate]
            storage = storage.view(-1, 1, spec.rate * storage.shape[2])
        return storage.view(torch.bfloat16) if storage.dtype == torch.int8 else storage, None

    def read(self, slots: Tensor, rows: Tensor) -> None:
        with self._transfer():
            own = self._placed(slots)
            if self._together == 1:
                found = torch.cat([plane[own] for plane in self._planes], dim=2)
            else:
                found = self.storage.new_empty(rows.shape)
                for plane, there, here in self._shares(own):
                    found[here] = plane[there]
            pinned = self._pinned(rows).copy_(found, non_blocking=True)
        rows.copy_(pinned)

    def write(self, slots: Tensor, rows: Tensor) -> None:
        with self._transfer():
            own, given = self._placed(slots), self._placed(rows)
            if self._together == 1:
                parts = given.split([plane.shape[2] for plane in self._planes], 2)
                for plane, part in zip(self._planes, parts, strict=True):
                    plane[own] = part
            else:
                for plane, there, here in self._shares(own):
                    plane[there] = given[here]

    def _shares(self, slots: Tensor) -> Iterator[tuple[Tensor, _Index, _Index]]:
        """Under a rate, yields each plane, the places of the slots' bytes in it, and the places of
        those bytes in the slots' rows."""
        width = self._spec.stored_width(torch.int8)
        columns = slots[:, None] % self._together * width + torch.arange(width, device=slots.device)
        for plane in self._planes:
            row, byte = ((columns >= 0) & (columns < plane.shape[2])).nonzero(as_tuple=True)
            yield plane, (slots[row] // self._together, 0, columns[row, byte]), (row, 0, byte)
            columns = columns - plane.shape[2]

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
