"""Finds markers in text that arrives in pieces. A `Reading` yields whenever it needs more text."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # what has arrived but is not consumed yet
        self.ended = False

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def comes(self, *markers: str) -> Reading[bool]:
        """Whether one of the markers comes next. It consumes nothing."""
        while not self.text.startswith(markers):
            if self.ended or not _may_begin(self.text, markers):
                return False
            yield
        return True

    def skips(self, *markers: str) -> Reading[bool]:
        """Consumes one of the markers if it comes next, and says whether it did."""
        if found := (yield from self.comes(*markers)):
            self.take(len(next(filter(self.text.startswith, markers))))
        return found

    def rest(self, emit: Callable[[str], None]) -> Reading[None]:
        """Emits all further text, and so never returns."""
        while True:
            emit(self.take(len(self.text)))
            yield

    def word(self, marker: str) -> Reading[str]:
        """Returns the text up to the marker, in one piece."""
        pieces: list[str] = []
        yield from self.until(pieces.append, marker)
        return "".join(pieces)

    def until(self, emit: Callable[[str], None], *markers: str, trim: bool = False) -> Reading[str]:
        """Emits the text up to the first marker, and consumes and returns the marker. It holds back
        whatever may be a marker's beginning. With `trim`, white space before the marker is dropped.
        """
        blanks: list[str] = []  # held back apart from the text, so that they are searched once
        while True:
            text = self.text
            found = min(((text.index(m), m) for m in markers if m in text), default=None)
            starts = range(max(0, len(text) - max(map(len, markers))), len(text) + 1)
            if found:
                free = self.take(found[0])
            elif self.ended:
                free, trim = self.take(len(text)), False
            else:
                free = self.take(next(at for at in starts if _may_begin(text[at:], markers)))
            if (kept := free.rstrip() if trim else free) or not trim:
                emit("".join(blanks) + kept)
                blanks.clear()
            blanks.append(free[len(kept) :])
            if found:
                return self.take(len(found[1]))
            yield


def _may_begin(text: str, markers: tuple[str, ...]) -> bool:
    return any(marker.startswith(text) for marker in markers)
