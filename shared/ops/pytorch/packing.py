"""The torch back end's layout of a matrix, which keeps each row in one piece."""

import torch
from torch import Tensor

from baton.shared.ops.encodings.base import Parts
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.interface import Matrices, MatrixFormat


def pack(parts: Parts, form: MatrixFormat) -> list[Tensor]:
    """Implements `Backend.pack`. A row of codes is their packed bits and then its factors."""
    if not isinstance(form.encoding, Codes):
        return list(parts)
    pieces = form.encoding.to_words(parts[0]), *parts[1:]
    return [torch.cat([_viewed(piece, torch.uint8) for piece in pieces], 1)]


def unpack(weights: Matrices, index: int, rows: Tensor | slice = slice(None)) -> Parts:
    """Returns some rows of one matrix of a stack, as its encoding's parts."""
    parts = [tensor[index][rows] for tensor in weights.encoded]
    codes, inputs = weights.format.encoding, weights.format.inputs
    if not isinstance(codes, Codes):
        return parts
    sizes = [factor.count(inputs) * factor.dtype.itemsize for factor in codes.factors]
    words, *factors = parts[0].split([inputs * codes.bits // 8, *sizes], 1)
    typed = (_viewed(each, f.dtype) for each, f in zip(factors, codes.factors, strict=True))
    return [codes.from_words(_viewed(words, torch.int32)), *typed]


def _viewed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads the rows' bytes as another type. They are copied, because a view must be aligned."""
    return rows.flatten().clone().view(dtype).view(len(rows), -1)
