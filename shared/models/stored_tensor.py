"""Where a tensor is in a checkpoint's files. Loads no torch."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

_Array = TypeVar("_Array", bound=Any)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a weight file, or one expert's part of a tensor that is stacked over experts."""

    file: str  # relative to the checkpoint's folder
    name: str  # in that file
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    expert: int | None = None
    rows: tuple[int, int] | None = None  # the start and the end of the expert's rows
    step: int = 1  # between those rows
    transposed: bool = False  # whether they are the expert's columns
    offset: int | None = None  # of its first byte, unless the file is from `torch.save`
    # The size of a head, if a GGUF file has the rows of each head's two halves in alternation.
    paired_rows: int = 0
    # The GGUF file and the offset of an fp32 factor for all values.
    scale: tuple[str, int] | None = None

    @property
    def part_shape(self) -> tuple[int, ...]:
        if self.rows is None:
            return self.shape
        rest = self.shape[1:2] if self.transposed else self.shape[2:]
        return len(range(*self.rows, self.step)), *([math.prod(rest)] if rest else [])

    def part_of(self, whole: _Array) -> _Array:
        if self.rows is None:
            return whole
        own = whole[self.expert].T if self.transposed else whole[self.expert]
        part: _Array = own[self.rows[0] : self.rows[1] : self.step].reshape(self.part_shape)
        return part
