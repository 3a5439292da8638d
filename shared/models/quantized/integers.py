"""Integer weights in groups, which AWQ, GPTQ and compressed-tensors pack in different ways."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.lazy_tensor import LazyTensor, stored_as
from baton.shared.models.quantized.scheme import Rows
from baton.shared.ops.encodings.base import Parts
from baton.shared.ops.encodings.codes import Codes, Factor

_SCALE_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def whole_row(inputs: int) -> int:
    """Returns a span that covers a row. Packing repeats a factor least for a multiple of 256."""
    return -(-inputs // 256) * 256


def scale_type(checkpoint: Checkpoint, name: str) -> torch.dtype:
    if (dtype := checkpoint.dtype(name)) not in _SCALE_TYPES:
        raise SetupError(f"The tensor {name} has the unsupported type {dtype}.")
    return _SCALE_TYPES[dtype]


@dataclass(frozen=True)
class Integers:
    """weight = scale * (code - zero point), with both for each `group_size` inputs of a row. A size
    of -1 stands for the whole row."""

    bits: int
    group_size: int

    def __post_init__(self) -> None:
        if self.group_size != -1 and (self.group_size <= 0 or self.group_size % self._least_group):
            raise SetupError(
                f"The quantisation's group_size is {self.group_size}. With {self.bits} bits it "
                f"must be -1 or a multiple of {self._least_group}."
            )

    @property
    def middle(self) -> int:
        """The zero point of symmetric weights."""
        return 1 << self.bits - 1

    def groups(self, inputs: int) -> int:
        return -(-inputs // self._span(inputs))

    def group_of_each(self, inputs: int) -> Tensor:
        """Returns the group of each input, if the inputs are not reordered."""
        return torch.arange(inputs) // self._span(inputs)

    def order(self, group_index: LazyTensor) -> LazyTensor:
        """Act-order scatters a group's inputs over the row. Returns the order that gathers them."""

        def read() -> Tensor:
            groups, order = group_index.read().long().sort(stable=True)
            if not torch.equal(groups, self.group_of_each(len(groups))):
                raise SetupError(
                    f"The tensor {group_index.name} does not divide the inputs into groups of "
                    f"{self.group_size}."
                )
            return order

        return LazyTensor(group_index.name, group_index.shape, read)

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        codes: Rows,
        scales: Rows,
        dtype: torch.dtype,
        zero_points: Rows | None = None,
        order: LazyTensor | None = None,
    ) -> LazyTensor:
        """Returns the matrix as codes of 4 or 8 bits, which hold narrower ones exactly. `codes` and
        `zero_points` give uint8, and `scales` gives `dtype`."""
        inputs, bits = shape[1], 4 if self.bits <= 4 else 8
        if inputs % self._least_group:
            raise SetupError(f"{name} has width {inputs}, no multiple of {self._least_group}.")
        span = self._span(inputs)
        scale = Factor(dtype, span)
        offset = (scale, Factor(torch.uint8, span)) if zero_points else ()
        encoding = Codes(bits, 16 if inputs % 32 or span % 32 else 32, (scale,), offset)

        def read(rows: slice) -> Parts:
            own, factors = codes(rows), scales(rows).contiguous()
            if order:
                own = own.index_select(1, order.read())
            if zero_points:
                return own, factors, -factors, zero_points(rows).contiguous()
            return own + ((1 << bits - 1) - self.middle), factors

        return stored_as(name, shape, encoding, read, order)

    @property
    def _least_group(self) -> int:
        return 16 if self.bits <= 4 else 32

    def _span(self, inputs: int) -> int:
        return self.group_size if 0 < self.group_size < inputs else whole_row(inputs)
