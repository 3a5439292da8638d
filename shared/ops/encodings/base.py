"""What every way of storing a matrix provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

# An encoded matrix. Each tensor has a row for each of the matrix's rows, so a matrix is sliced or
# joined by slicing or joining every one of them.
Parts = Sequence[Tensor]


class Encoding(ABC):
    """A way of storing a matrix, apart from any back end's layout. Its methods are the reference
    that kernels are tested against. Subclasses are frozen dataclasses, so they compare by value."""

    version: ClassVar[int]  # Raise it with any change to the bytes that a back end packs.
    tensors: ClassVar[tuple[str, ...]] = ("data",)  # the names of the tensors that it packs into

    @property
    def key(self) -> str:
        """Stands for the encoding in the name of a packed file."""
        return f"{self!r} version {self.version}"

    @abstractmethod
    def row_bytes(self, inputs: int) -> int:
        """Returns the size of one row."""

    @abstractmethod
    def encode(self, matrix: Tensor) -> Parts:
        """Rounds a matrix of floats to this encoding."""

    @abstractmethod
    def decode(self, parts: Parts) -> Tensor:
        """Returns the weights as floats, to be multiplied by the result of `round_inputs`."""

    @abstractmethod
    def round_inputs(self, x: Tensor) -> Tensor:
        """Returns rows of activations as a product with such a matrix sees them."""
