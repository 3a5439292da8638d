"""Chooses the encoding of each of a model's matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from baton.shared.models.lazy_tensor import LazyTensor
from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import GROUP, FittedInt4, RoundedInt8

# The most inputs that share an int8 scale. Larger groups are faster and smaller ones more accurate.
# Stacks of matrices, which are mostly experts, are most of the arithmetic, and single matrices,
# such as attention's, most of the error.
EXPERT_GROUP, DENSE_GROUP = 256, 64


class Use(Enum):
    """What a matrix is for, as far as that decides its encoding."""

    EXACT = auto()  # It stays in fp32 whatever the precision, as a router's must.
    BULK = auto()  # the routed experts, or a dense model's MLPs
    TIED = auto()  # the embedding table that is also the head
    OTHER = auto()


@dataclass(frozen=True)
class Precision:
    """The types that a model computes in. Its string is part of the packed file's name."""

    dtype: torch.dtype  # of the matrices that nothing else decides
    quantization: str | None
    cache_dtype: torch.dtype

    @property
    def description(self) -> str:
        """Names the KV cache's type too, if it differs."""
        cache = str(self.cache_dtype).removeprefix("torch.")
        return str(self) if self.cache_dtype == self.dtype else f"{self} with a cache in {cache}"

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name}-{self.quantization}" if self.quantization else name

    def encoding(self, sources: Sequence[LazyTensor], use: Use) -> Encoding:
        """Returns the encoding for a stack of matrices. Quantised weights stay as they are stored
        if the kernels can take them and the whole stack is stored alike, unless w4a8 asks for
        fewer bits than they have."""
        inputs, stored = sources[0].shape[1], sources[0].encoding
        if any(source.encoding != stored for source in sources):
            stored = None
        if use is Use.EXACT:
            return Floats(torch.float32)
        w4a8 = self.quantization == "w4a8" and inputs % GROUP == 0
        if w4a8 and use is Use.BULK and not (isinstance(stored, Codes) and stored.bits == 4):
            return FittedInt4()
        if stored and not isinstance(stored, Floats):
            return stored
        if w4a8 and use is Use.TIED:
            return RoundedInt8()
        if self.quantization or any(source.quantized for source in sources):
            return Int8.rotating(inputs, EXPERT_GROUP if len(sources) > 1 else DENSE_GROUP)
        return stored if stored and self.dtype != torch.float32 else Floats(self.dtype)
