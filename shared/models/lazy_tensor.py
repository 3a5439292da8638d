"""Tensors that have been checked but not read, and ways to rearrange them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.ops.encodings.base import Encoding, Parts
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.encodings.floats import Floats


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known and whose values are read on demand, from any thread.

    For a tensor that is stored as floats, `read` returns a view of the mapped file, so a slice of
    it costs only the slice. A tensor whose values must be computed has `narrow` for that purpose.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # as floats
    narrow: "Callable[[range], LazyTensor] | None" = None  # gives some rows and computes no others
    quantized: bool = False  # Such a matrix is packed as int8 if it has no `encoding`.
    encoding: Encoding | None = None  # one that holds the matrix without rounding it
    read_encoded: Callable[[], Parts] | None = None  # needed unless the encoding is `Floats`
    order: "LazyTensor | None" = None  # [inputs]: the input of each column of `read_encoded`
    bias: "LazyTensor | None" = None  # [outputs, 1], of the linear layer that this is the weight of


def computed_by_rows(
    name: str,
    shape: tuple[int, ...],
    read: Callable[[slice], Tensor],
    *,
    encoding: Encoding | None = None,
    read_encoded: Callable[[slice], Parts] | None = None,
) -> LazyTensor:
    """Returns a quantised matrix whose readers compute the rows that they are given."""

    def part(rows: range) -> LazyTensor:
        cut = slice(rows.start, rows.stop)
        return LazyTensor(
            name=name,
            shape=(len(rows), *shape[1:]),
            read=partial(read, cut),
            narrow=lambda inner: part(rows[inner.start : inner.stop]),
            quantized=True,
            encoding=encoding,
            read_encoded=partial(read_encoded, cut) if read_encoded else None,
        )

    return part(range(shape[0]))


def stored_as(
    name: str,
    shape: tuple[int, int],
    encoding: Encoding,
    read_encoded: Callable[[slice], Parts],
    order: LazyTensor | None = None,
) -> LazyTensor:
    """Returns a quantised matrix that the kernels take as its checkpoint has it. If it has an
    `order`, column j of its encoded form multiplies input order[j]."""

    def read(rows: slice) -> Tensor:
        matrix = encoding.decode(read_encoded(rows))
        return matrix if order is None else matrix[:, order.read().argsort()]

    matrix = computed_by_rows(name, shape, read, encoding=encoding, read_encoded=read_encoded)
    return replace(matrix, order=order)


def bias_of(source: LazyTensor) -> LazyTensor:
    """Returns a matrix's bias, or zeros if it has none."""
    shape = source.shape[0], 1
    return source.bias or LazyTensor(source.name, shape, lambda: torch.zeros(shape))


def joinable(sources: Sequence[LazyTensor]) -> bool:
    """Whether the matrices can be `concatenated` without giving up an encoding."""
    return all(each.encoding == sources[0].encoding and not each.order for each in sources)


def concatenated(sources: Sequence[LazyTensor]) -> LazyTensor:
    """Joins the rows of `joinable` matrices, one matrix after another."""
    readers = [source.read_encoded for source in sources if source.read_encoded]

    def read_encoded() -> Parts:
        return [torch.cat(parts) for parts in zip(*(read() for read in readers), strict=True)]

    def narrow(rows: range) -> LazyTensor:
        parts, first = [], 0
        for source in sources:
            if own := range(max(rows.start - first, 0), min(rows.stop - first, source.shape[0])):
                parts.append(rows_of(source, own))
            first += source.shape[0]
        return concatenated(parts)

    biased = any(source.bias for source in sources)
    return LazyTensor(
        name=sources[0].name,
        shape=(sum(source.shape[0] for source in sources), *sources[0].shape[1:]),
        read=lambda: torch.cat([source.read() for source in sources]),
        narrow=narrow,
        quantized=any(source.quantized for source in sources),
        encoding=sources[0].encoding,
        read_encoded=read_encoded if readers else None,
        bias=concatenated([bias_of(source) for source in sources]) if biased else None,
    )


def rows_of(source: LazyTensor, rows: range, each: int = 1) -> LazyTensor:
    """Selects a range of a matrix's rows. `rows` counts in units of `each` rows, such as heads."""
    rows = range(rows.start * each, rows.stop * each)
    if rows == range(source.shape[0]):
        return source
    bias = source.bias and rows_of(source.bias, rows)
    if source.narrow:
        return replace(source.narrow(rows), order=source.order, bias=bias)
    shape, cut = (len(rows), *source.shape[1:]), slice(rows.start, rows.stop)
    return replace(source, shape=shape, read=lambda: source.read()[cut], bias=bias)


def gathered(source: LazyTensor, runs: Sequence[range]) -> LazyTensor:
    """Selects several ranges of a matrix's rows, one below the other."""
    return replace(concatenated([rows_of(source, run) for run in runs]), order=source.order)


def with_input_order(source: LazyTensor, order: Tensor) -> LazyTensor:
    """Returns the matrix for which `source` has the weights of input order[j] in column j. Codes
    stay in their stored order, because their groups cannot be taken apart."""
    return replace(
        source,
        read=lambda: source.read()[:, order.argsort()],
        narrow=lambda rows: with_input_order(rows_of(source, rows), order),
        order=LazyTensor(source.name, (len(order),), lambda: order)
        if source.read_encoded
        else None,
    )


def per_head(
    source: LazyTensor, heads: int, rows: range, transposed: bool = False
) -> list[LazyTensor]:
    """Splits a matrix by heads, and selects `rows` of each head's part.

    Codes cannot be transposed, because their groups would then run across the sums. They become
    fp32, which holds them exactly. A checkpoint's int8 is quantised anew.
    """
    name = f"{source.name}[{rows.start}:{rows.stop}]"

    def part(first: int) -> LazyTensor:
        own = rows_of(source, range(first + rows.start, first + rows.stop))

        def read() -> Tensor:
            if own.bias and own.bias.read().any():
                raise SetupError(f"{source.name} has a bias, which is not supported in its place.")
            return own.read().T if transposed else own.read()

        shape = own.shape[::-1] if transposed else own.shape
        if isinstance(own.encoding, Floats):
            return LazyTensor(name, shape, read, encoding=own.encoding)
        if not isinstance(own.encoding, Codes):
            return LazyTensor(name, shape, read, quantized=own.quantized)
        if transposed:
            return LazyTensor(name, shape, read, encoding=Floats(torch.float32))
        return replace(own, name=name)

    return [part(first) for first in range(0, source.shape[0], source.shape[0] // heads)]
