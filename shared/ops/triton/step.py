"""A batch as the kernels see it: one buffer of integers on the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from baton.shared.ops.batch import NO_STATE, Batch


class Extent(NamedTuple):
    """All that the host knows of a step while it launches the kernels. If the step is `padded`,
    these are upper bounds, and the same launches serve any batch within them."""

    rows: int
    outputs: int
    sequences: int
    context: int  # Every position is below it.
    block_size: int
    padded: bool = False

    @classmethod
    def of(cls, batch: Batch) -> "Extent":
        counts = len(batch.tokens), len(batch.output_rows), len(batch.block_starts)
        return cls(*counts, max(batch.positions, default=0) + 1, batch.block_size)


class Sections(NamedTuple):
    """The parts of the buffer. A row of padding has position -1, so it sees no key, and slot -1."""

    real_rows: Tensor  # [1]
    real_outputs: Tensor  # [1]
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    window_slots: Tensor
    starts: Tensor  # of each row's block table, in `tables`
    window_starts: Tensor
    output_rows: Tensor
    first_rows: Tensor  # of each row's sequence
    sources: Tensor  # the state that each row's sequence begins from
    segment_starts: Tensor  # [sequences + 1]
    segments: Tensor  # [segments, 4]: the first row, and then a `StateSegment`
    tables: Tensor  # It comes last, because only its size does not follow from the extent.

    @classmethod
    def of(cls, buffer: Tensor, extent: Extent) -> "Sections":
        sizes = _sizes(extent)
        return cls(*buffer.split([*sizes, len(buffer) - sum(sizes)]))


def _sizes(extent: Extent) -> list[int]:
    """Returns the lengths of all sections but the last. Each is a multiple of 16 bytes, because
    Triton compiles anew for another alignment."""
    room = max(extent.rows, extent.outputs) // 4 * 4 + 4
    return [4, 4, *[room] * 10, 4 * room]


def numbers_of(batch: Batch, extent: Extent) -> NDArray[np.int32]:
    """Returns the contents of the buffer."""
    lengths = np.diff(batch.row_starts)

    def by_row(values: ArrayLike) -> NDArray[np.int32]:
        return np.repeat(values, lengths) if np.size(values) else np.zeros(0, np.int32)

    segments = np.array(batch.state_segments, np.int32).reshape(-1, 3)
    firsts = np.concatenate(([0], segments[:, 0]))[:-1]
    sources: ArrayLike = segments[batch.segment_starts[:-1], 1] if len(segments) else []
    contents: list[tuple[ArrayLike, int]] = [
        ([len(batch.tokens)], 0),
        ([len(batch.output_rows)], 0),
        (batch.tokens, 0),
        (batch.positions, -1),
        (batch.slots, -1),
        (batch.window_slots, -1),
        (by_row(batch.block_starts), 0),
        (by_row(batch.window_starts) + len(batch.blocks), 0),
        (batch.output_rows, 0),
        (by_row(batch.row_starts[:-1]), 0),
        (by_row(sources), NO_STATE),
        (batch.segment_starts, len(segments)),
        (np.column_stack((firsts, segments)).ravel(), 0),
    ]
    sizes, tables = _sizes(extent), batch.blocks + batch.window_blocks
    numbers, start = np.empty(sum(sizes) + len(tables), np.int32), 0
    for (values, fill), size in zip(contents, sizes, strict=True):
        numbers[start : start + size] = fill
        numbers[start : start + np.size(values)] = values
        start += size
    numbers[start:] = tables
    return numbers


def staged(numbers: NDArray[np.generic], device: torch.device) -> Tensor:
    """Returns a tensor that can be copied to the device without waiting for it."""
    tensor = torch.from_numpy(numbers)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def uploaded(numbers: NDArray[np.generic], device: torch.device) -> Tensor:
    return staged(numbers, device).to(device, non_blocking=True)


class Step:
    """A batch's buffer on the device."""

    def __init__(self, extent: Extent, buffer: Tensor) -> None:
        self.extent = extent
        self.sections = Sections.of(buffer, extent)

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "Step":
        extent = Extent.of(batch)
        return cls(extent, uploaded(numbers_of(batch, extent), device))

    @property
    def has_prompts(self) -> bool:
        return self.extent.rows > self.extent.sequences
