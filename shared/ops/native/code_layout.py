"""Describes an encoding of codes to the kernels."""

import functools

import torch
from torch import Tensor

from baton.shared.ops.encodings.codes import FACTOR_TYPES, Codes, Factor
from baton.shared.ops.native.packing import packed_span


@functools.cache  # A recorded call holds only the tensor's address.
def code_layout(codes: Codes) -> Tensor:
    """Returns the fields of `CodeLayout` in csrc/code_layout.h."""

    def product(factors: tuple[Factor, ...]) -> list[int]:
        each = [(FACTOR_TYPES.index(f.dtype), packed_span(f), f.divisor) for f in factors]
        return [len(factors), *(n for factor in [*each, (0, 0, 0), (0, 0, 0)][:2] for n in factor)]

    if codes.table:
        centre = -min(codes.table.levels)
        table = [level + centre for level in codes.table.levels]
    else:
        # With an offset, a centre only serves to keep AVX2's sums in 16 bits. 4 bits need none.
        centre = 0 if codes.offset and codes.bits == 4 else 1 << codes.bits - 1
        table = list(range(16))
    divisor = round(1 / codes.table.unit) if codes.table else 1
    fields = [codes.bits, codes.group, centre, divisor, codes.integer_scaling]
    fields += [codes.table is not None, *table]
    return torch.tensor([*fields, *product(codes.scale), *product(codes.offset)], dtype=torch.int32)
