"""Tensors that have been checked but not read, and ways to rearrange them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.shared.ops.interface import Int8Rows


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known and whose values are read on demand."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # as floats
    quantized: bool = False  # If the checkpoint has it quantised, it is packed as int8 too.
    read_int8: Callable[[], Int8Rows] | None = None  # if the kernels can take it as it is stored


def concatenated(sources: Sequence[LazyTensor]) -> LazyTensor:
    """Joins the matrices' rows, one matrix after another."""
    int8_readers = [source.read_int8 for source in sources if source.read_int8]

    def read_int8() -> Int8Rows:
        return Int8Rows(*map(torch.cat, zip(*(read() for read in int8_readers), strict=True)))

    return LazyTensor(
        name=sources[0].name,
        shape=(sum(source.shape[0] for source in sources), *sources[0].shape[1:]),
        read=lambda: torch.cat([source.read() for source in sources]),
        quantized=any(source.quantized for source in sources),
        read_int8=read_int8 if len(int8_readers) == len(sources) else None,
    )


def rows_of(source: LazyTensor, rows: range, each: int = 1) -> LazyTensor:
    """Selects a range of a matrix's rows. `rows` counts in units of `each` rows, such as heads."""
    cut, read_int8 = slice(rows.start * each, rows.stop * each), source.read_int8
    return replace(
        source,
        shape=(len(rows) * each, *source.shape[1:]),
        read=lambda: source.read()[cut],
        read_int8=read_int8 and (lambda: Int8Rows(*(part[cut] for part in read_int8()))),
    )


def per_head(
    source: LazyTensor, heads: int, kept: range, rows: range, transposed: bool = False
) -> list[LazyTensor]:
    """Splits a matrix by heads, and selects `rows` of each head's part. Reading the `kept` heads in
    order reads the matrix only once."""
    shape = (source.shape[1], len(rows)) if transposed else (len(rows), source.shape[1])
    unread: dict[int, Tensor] = {}

    def part(head: int) -> LazyTensor:
        def read() -> Tensor:
            if head not in unread:
                whole = source.read().unflatten(0, (heads, -1))
                unread.update({number: whole[number] for number in kept})
            matrix = unread.pop(head)[rows.start : rows.stop]
            return matrix.T if transposed else matrix

        return LazyTensor(f"{source.name}[{rows.start}:{rows.stop}]", shape, read, source.quantized)

    return [part(head) for head in range(heads)]
