"""Tokenizes a long text piece by piece, with the same result as all at once.

A tokenizer takes some 400 bytes of memory for each character, and cannot be interrupted. Pieces
bound that memory, and let the caller stop or serve others in between.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from baton.shared.text.tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 15
MAX_UNBROKEN_BYTES = 1 << 19
_MARGIN = 256  # characters on each side of a cut, which is more than any token has
# The end of a word, of a line, or of a special token before another.
_WORD_END = re.compile(r"\S(?=\s)|\w(?=\W)|\n(?=\S)|>(?=<)")


class UnbrokenTextError(ValueError):
    """A text goes on for more than `MAX_UNBROKEN_BYTES` without a place where it can be cut."""


class Piece(NamedTuple):
    tokens: list[int]
    offsets: list[int]  # if they are wanted: where in the whole text each token begins
    end: int  # how many of the text's characters have been tokenized


class _Cut(NamedTuple):
    """The text after a cut is tokenized together with some context before it, because a tokenizer
    may treat the start of a text specially. The context's tokens are then dropped."""

    at: int
    context_start: int
    context_tokens: int


def encode_in_pieces(
    tokenizer: Tokenizer, text: str, with_offsets: bool = False, size: int = PIECE_CHARACTERS
) -> Iterator[Piece]:
    """Yields the tokens of about `size` characters at a time, without special ones such as BOS."""
    cut = _Cut(0, 0, 0)
    while cut.at < len(text):
        _, start, dropped = cut
        earliest = cut.at + size
        cut = _next_cut(tokenizer, text, earliest)
        if len(text[earliest : cut.at].encode()) > MAX_UNBROKEN_BYTES:
            raise UnbrokenTextError
        piece = text[start : cut.at]
        if with_offsets:
            tokens, offsets = tokenizer.encode_with_offsets(piece)
        else:
            tokens, offsets = tokenizer.encode(piece, add_special_tokens=False), []
        yield Piece(tokens[dropped:], [start + offset for offset in offsets[dropped:]], cut.at)


def _next_cut(tokenizer: Tokenizer, text: str, earliest: int) -> _Cut:
    """Finds the end of a word where what follows does not change the tokens before it. If there is
    none within the limit, the cut is at the text's end."""

    def word_end(start: int) -> int:
        found = _WORD_END.search(text, start, earliest + MAX_UNBROKEN_BYTES)
        return found.end() if found else len(text)

    start = earliest
    for stride in itertools.count():  # It varies, so that no text repeats in step with it.
        start = word_end(start + stride)
        at = word_end(start + _MARGIN + stride)
        if (end := word_end(at + _MARGIN)) == len(text):
            break
        context = tokenizer.encode(text[start:at], add_special_tokens=False)
        if tokenizer.encode(text[start:end], add_special_tokens=False)[: len(context)] == context:
            return _Cut(at, start, len(context))
    return _Cut(len(text), 0, 0)
