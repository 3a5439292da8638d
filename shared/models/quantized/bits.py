"""Unpacks unsigned integers that lie end to end, the first in the lowest bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def word_count(fields: int, bits: int) -> int:
    """Returns how many words of 32 bits the fields take."""
    return -(-fields * bits // 32)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Returns the fields of each row of a matrix of integers, as uint8."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([data >> shift & mask for shift in range(0, 8, bits)], -1).flatten(1)
    starts = torch.arange(data.shape[1] * 8 // bits, dtype=torch.int32) * bits
    pairs = data | pad(data[:, 1:], (0, 1)).short() << 8  # A field may span two bytes.
    return (pairs[:, starts // 8] >> (starts % 8).short()).to(torch.uint8) & mask


def words_around(fields: slice, bits: int) -> tuple[slice, slice]:
    """Returns the words that hold a range of fields, and the range's place among their fields."""
    first, end = fields.start // 32, -(-fields.stop // 32)
    words = slice(first * bits, end * bits)
    return words, slice(fields.start - 32 * first, fields.stop - 32 * first)
