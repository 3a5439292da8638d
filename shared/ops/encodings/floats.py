"""Matrices of floats."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.shared.ops.encodings.base import Encoding, Parts


@dataclass(frozen=True)
class Floats(Encoding):
    """Weights in fp32, bf16 or fp16. Activations are rounded to bf16 for bf16 weights. They stay in
    fp32 for fp16 weights, because fp16's range is too small for some of them."""

    version = 1
    dtype: torch.dtype

    def row_bytes(self, inputs: int) -> int:
        return inputs * self.dtype.itemsize

    def encode(self, matrix: Tensor) -> Parts:
        return [matrix.to(self.dtype)]

    def decode(self, parts: Parts) -> Tensor:
        return parts[0].to(self._input_type)

    def round_inputs(self, x: Tensor) -> Tensor:
        return x.to(self._input_type)

    @property
    def _input_type(self) -> torch.dtype:
        return torch.float32 if self.dtype == torch.float16 else self.dtype
