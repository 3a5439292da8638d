"""Where a tensor is in a checkpoint's files. Loads no torch."""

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
    offset: int | None = None  # of its first byte, unless the file is from `torch.save`
    # The size of a head, if a GGUF file has the rows of each head's two halves in alternation.
    paired_rows: int = 0
    # The GGUF file and the offset of an fp32 factor for all values.
    scale: tuple[str, int] | None = None

    @property
    def part_shape(self) -> tuple[int, ...]:
        return self.shape if self.rows is None else (self.rows[1] - self.rows[0], *self.shape[2:])

    def part_of(self, whole: _Array) -> _Array:
        if self.rows is None:
            return whole
        part: _Array = whole[self.expert, self.rows[0] : self.rows[1]]
        return part
