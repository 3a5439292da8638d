"""Parses a large JSON document in steps. `json.loads` would hold the GIL from start to end, and
would build millions of values before anybody could count them.

Only the brackets, commas and colons are read here. `json` reads all else.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from baton.shared.protocol.pacing import Steps

_SPACE = re.compile(r"[ \t\n\r]*")
_INTEGERS = re.compile(r"[-0-9][-0-9, \t\n\r]{0,32768},")  # a stretch of a list of token ids
_scalar = json.JSONDecoder().raw_decode

# It is told of each step: the top-level field, the depth, and how many values and how many
# integers in lists were read. It raises to end the parse.
Counter = Callable[[str, int, int, int], None]


def parse(text: str, count: Counter) -> Steps[Any]:
    """Gives what `json.loads` gives, or raises a `ValueError`."""
    reader = _Reader(text, count)
    value = yield from reader.value("", 0)
    if reader.peek():
        raise json.JSONDecodeError("Extra data", text, reader.at)
    return value


class _Reader:
    def __init__(self, text: str, count: Counter) -> None:
        self.at = 0
        self._text = text
        self._count = count

    def peek(self) -> str:
        """Skips white space, and returns the next character."""
        if space := _SPACE.match(self._text, self.at):
            self.at = space.end()
        return self._text[self.at : self.at + 1]

    def value(self, field: str, depth: int) -> Steps[Any]:
        yield
        first = self.peek()
        self._count(field, depth, 1, 0)
        if first == "[":
            return (yield from self._list(field, depth))
        if first == "{":
            return (yield from self._object(field, depth))
        value, self.at = _scalar(self._text, self.at)
        return value

    def _list(self, field: str, depth: int) -> Steps[list[Any]]:
        items: list[Any] = []
        more = self._open("]")
        while more:
            self.peek()
            if stretch := _INTEGERS.match(self._text, self.at):
                integers = self._integers(stretch)
                self._count(field, depth, 0, len(integers))
                items += integers
                yield
            else:
                items.append((yield from self.value(field, depth + 1)))
                more = self._take(",", "]") == ","
        return items

    def _integers(self, stretch: re.Match[str]) -> list[int]:
        try:
            integers: list[int] = json.loads(f"[{stretch[0][:-1]}]")
        except json.JSONDecodeError as error:
            raise json.JSONDecodeError(error.msg, self._text, self.at + error.pos - 1) from None
        self.at = stretch.end()
        return integers

    def _object(self, field: str, depth: int) -> Steps[dict[str, Any]]:
        members: dict[str, Any] = {}
        more = self._open("}")
        while more:
            if self.peek() != '"':
                raise json.JSONDecodeError("Expecting a name in quotes", self._text, self.at)
            name, self.at = _scalar(self._text, self.at)
            self._take(":")
            members[name] = yield from self.value(field if depth else name[:100], depth + 1)
            more = self._take(",", "}") == ","
        return members

    def _open(self, closing: str) -> bool:
        """Passes an opening bracket, and returns whether anything comes before `closing`."""
        self.at += 1
        empty = self.peek() == closing
        self.at += empty
        return not empty

    def _take(self, *expected: str) -> str:
        if (found := self.peek()) not in expected:
            raise json.JSONDecodeError(f"Expecting {expected[0]!r} delimiter", self._text, self.at)
        self.at += 1
        return found
