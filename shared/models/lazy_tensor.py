"""Tensors that have been checked but not read, and ways to rearrange them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from baton.shared.ops.interface import Int8Rows


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known and whose values are read on demand, from any thread.

    For a tensor that is stored as floats, `read` returns a view of the mapped file, so a slice of
    it costs only the slice. A tensor whose values must be computed has `narrow` for that purpose.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # as floats
    quantized: bool = False  # If the checkpoint has it quantised, it is packed as int8 too.
    read_int8: Callable[[], Int8Rows] | None = None  # if the kernels can take it as it is stored
    narrow: "Callable[[range], LazyTensor] | None" = None  # gives some rows and computes no others


def computed_by_rows(
    stored: LazyTensor,
    read: Callable[[slice], Tensor],
    read_int8: Callable[[slice], Int8Rows] | None = None,
) -> LazyTensor:
    """Returns a quantised matrix whose readers compute the rows that they are given."""

    def part(rows: range) -> LazyTensor:
        cut = slice(rows.start, rows.stop)
        return LazyTensor(
            name=stored.name,
            shape=(len(rows), *stored.shape[1:]),
            read=partial(read, cut),
            quantized=True,
            read_int8=partial(read_int8, cut) if read_int8 else None,
            narrow=lambda inner: part(rows[inner.start : inner.stop]),
        )

    return part(range(stored.shape[0]))


def concatenated(sources: Sequence[LazyTensor]) -> LazyTensor:
    """Joins the matrices' rows, one matrix after another."""
    int8_readers = [source.read_int8 for source in sources if source.read_int8]

    def read_int8() -> Int8Rows:
        return Int8Rows(*map(torch.cat, zip(*(read() for read in int8_readers), strict=True)))

    def narrow(rows: range) -> LazyTensor:
        parts, first = [], 0
        for source in sources:
            if own := range(max(rows.start - first, 0), min(rows.stop - first, source.shape[0])):
                parts.append(rows_of(source, own))
            first += source.shape[0]
        return concatenated(parts)

    return LazyTensor(
        name=sources[0].name,
        shape=(sum(source.shape[0] for source in sources), *sources[0].shape[1:]),
        read=lambda: torch.cat([source.read() for source in sources]),
        quantized=any(source.quantized for source in sources),
        read_int8=read_int8 if len(int8_readers) == len(sources) else None,
        narrow=narrow,
    )


def rows_of(source: LazyTensor, rows: range, each: int = 1) -> LazyTensor:
    """Selects a range of a matrix's rows. `rows` counts in units of `each` rows, such as heads."""
    rows = range(rows.start * each, rows.stop * each)
    if rows == range(source.shape[0]):
        return source
    if source.narrow:
        return source.narrow(rows)
    shape = len(rows), *source.shape[1:]
    return replace(source, shape=shape, read=lambda: source.read()[rows.start : rows.stop])


def per_head(
    source: LazyTensor, heads: int, rows: range, transposed: bool = False
) -> list[LazyTensor]:
    """Splits a matrix by heads, and selects `rows` of each head's part."""
    shape = (source.shape[1], len(rows)) if transposed else (len(rows), source.shape[1])

    def part(first: int) -> LazyTensor:
        def read() -> Tensor:
            matrix = rows_of(source, range(first + rows.start, first + rows.stop)).read()
            return matrix.T if transposed else matrix

        return LazyTensor(f"{source.name}[{rows.start}:{rows.stop}]", shape, read, source.quantized)

    return [part(first) for first in range(0, source.shape[0], source.shape[0] // heads)]
