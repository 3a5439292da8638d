"""Reads a GGUF file's tensors, some rows at a time."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.shared.models.gguf.blocks import BLOCK_TYPES
from baton.shared.models.gguf.container import read_bytes
from baton.shared.models.gguf.header import row_bytes
from baton.shared.models.lazy_tensor import LazyTensor, computed_by_rows, stored_as
from baton.shared.models.stored_tensor import StoredTensor
from baton.shared.ops.encodings.floats import Floats

log = logging.getLogger(__name__)

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def report_rounding(tensors: Collection[StoredTensor]) -> None:
    """Reports the types whose weights will be rounded again."""
    others = {t.name: t.dtype for t in tensors if not _is_kept(t) and t.dtype != "I32"}
    for dtype, count in sorted(Counter(others.values()).items()):
        log.warning(
            "%s has no kernel, so its %d tensors are converted to int8, a byte for each weight. "
            "With -q w4a8, experts and a dense model's MLPs get 4 bits instead.",
            *(f"Scaled {dtype}" if dtype in _FLOATS.keys() | BLOCK_TYPES else dtype, count),
        )


def _is_kept(tensor: StoredTensor) -> bool:
    """Whether there is an encoding that holds the tensor exactly."""
    if blocks := BLOCK_TYPES.get(tensor.dtype):
        return blocks.scaled or not tensor.scale
    return tensor.dtype in _FLOATS and not tensor.scale


def lazy_tensor(file: Path, stored: StoredTensor) -> LazyTensor:
    """Returns a vector or a matrix, in the encoding that holds it exactly if there is one."""
    rows, name, shape = _Rows(file, stored), stored.name, stored.shape
    if stored.dtype == "I32":
        cut = slice(0, shape[0])
        return LazyTensor(name, shape, lambda: torch.from_numpy(rows.bytes(cut).view("<i4")))
    if len(shape) == 1 and stored.paired_rows:  # A bias is reordered as a column.
        column = _Rows(file, replace(stored, shape=(*shape, 1)))
        return LazyTensor(name, shape, lambda: column.floats(slice(0, shape[0]))[:, 0])
    if len(shape) == 1:
        return LazyTensor(name, shape, lambda: rows.floats(slice(0, 1))[0])
    if not _is_kept(stored):
        return computed_by_rows(name, shape, rows.floats)
    if stored.dtype in _FLOATS:
        return _floats(rows, range(shape[0]))
    blocks, (outputs, inputs) = BLOCK_TYPES[stored.dtype], shape
    return stored_as(
        name,
        (outputs, inputs),
        blocks.encoding,
        lambda cut: blocks.parts(rows.bytes(cut), inputs, rows.scale()),
    )


@dataclass(frozen=True)
class _Rows:
    """Reads runs of a tensor's rows, in the order that the source's checkpoint had them."""

    file: Path
    stored: StoredTensor

    def bytes(self, rows: slice) -> NDArray[np.uint8]:
        if not (dim := self.stored.paired_rows):
            return self._read(rows.start, rows.stop)
        start, stop = rows.start // dim * dim, -(-rows.stop // dim) * dim
        order = np.arange(stop - start).reshape(-1, dim // 2, 2).swapaxes(1, 2).reshape(-1)
        return self._read(start, stop)[order[rows.start - start : rows.stop - start]]

    def floats(self, rows: slice) -> Tensor:
        import gguf

        data, dtype = self.bytes(rows), self.stored.dtype
        if dtype in _FLOATS:
            values = torch.from_numpy(data).view(_FLOATS[dtype])
        else:
            values = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[dtype]))
        return values.float() * self.scale() if self.stored.scale else values

    def scale(self) -> float:
        if not self.stored.scale:
            return 1.0
        name, offset = self.stored.scale
        return float(read_bytes(self.file.with_name(name), offset, 4).view("<f4")[0])

    def _read(self, start: int, stop: int) -> NDArray[np.uint8]:
        assert self.stored.offset is not None
        size = row_bytes(self.stored.dtype, self.stored.shape[-1])
        data = read_bytes(self.file, self.stored.offset + start * size, (stop - start) * size)
        return data.reshape(-1, size)


def _floats(source: _Rows, rows: range) -> LazyTensor:
    return LazyTensor(
        source.stored.name,
        (len(rows), source.stored.shape[1]),
        read=lambda: source.floats(slice(rows.start, rows.stop)),
        narrow=lambda inner: _floats(source, rows[inner.start : inner.stop]),
        encoding=Floats(_FLOATS[source.stored.dtype]),
    )
