"""Splits an answer's text into reasoning, content and tool calls, as it arrives.

The result is the same wherever the text is cut. Calls need no checking, because a grammar made
them. The parser is written as generators, which yield whenever they need more text.
"""

import re
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import TypeVar

import msgspec

from baton.shared.protocol.events import Part, PartKind
from baton.shared.protocol.task import OutputFormat, Signatures
from baton.shared.text.call_syntax import (
    AS_TEXT,
    END_PARAMETER,
    GEMMA_NULL,
    GEMMA_PUNCTUATION,
    GEMMA_QUOTE,
    PARAMETER,
    ArgumentTags,
    ToolFormat,
    to_json,
    untagged_opening,
)
from baton.shared.text.grammar_schema import value_type
from baton.shared.text.reasoning import END_THINK, THINK
from baton.shared.text.tool_formats import TOOL_FORMATS

T = TypeVar("T")
Reading = Generator[None, None, T]

_UNTAGGED = re.compile(untagged_opening(r'[^"]+'))
_UNTAGGED_STARTS = '{"name":"', '{"type":"function","name":"'  # without white space
_LONGEST_OPENING = 1000  # characters


class OutputParser:
    def __init__(self, form: OutputFormat, functions: Signatures) -> None:
        self._functions = functions
        self._text = ""  # what has arrived but is not parsed yet
        self._ended = False
        self._parts: list[Part] = []
        self._reading = self._read(form)

    def push(self, text: str, last: bool) -> list[Part]:
        """Returns the parts that `text` completes. Nothing is held back after the `last`."""
        self._text, self._ended, self._parts = self._text + text, last, []
        next(self._reading)
        return self._parts

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _read(self, form: OutputFormat) -> Reading[None]:
        content = partial(self._emit, "content")
        calls = TOOL_FORMATS[form.tool_format] if form.tool_format else None
        if form.reasoning == "begun" or (
            form.reasoning == "possible" and (yield from self._skips(THINK))
        ):
            endings = END_THINK, *(calls.triggers if calls else ())
            ending = yield from self._until(partial(self._emit, "reasoning"), *endings)
            if calls and ending != END_THINK:
                yield from self._calls(calls)
            while not (rest := self._take(len(self._text)).lstrip(" \n")):
                yield
            self._text = rest
        if calls and calls.untagged and (yield from self._begins_with_call()):
            yield from self._calls(calls)
        if calls and not form.constrained:
            yield from self._until(content, *calls.triggers, trim=True)
            yield from self._calls(calls)
        if calls and (yield from self._skips(*calls.triggers)):
            yield from self._calls(calls)
        while True:
            content(self._take(len(self._text)))
            yield

    def _begins_with_call(self) -> Reading[bool]:
        """Whether a call without a trigger comes next. It consumes nothing."""
        while not (opening := _UNTAGGED.match(self._text)):
            start = "".join(self._text.split())
            possible = any(each.startswith(start[: len(each)]) for each in _UNTAGGED_STARTS)
            if self._ended or not possible or len(self._text) > _LONGEST_OPENING:
                return False
            yield
        return opening["name"] in self._functions

    def _calls(self, form: ToolFormat) -> Reading[None]:
        """Reads tool calls. It never returns, because nothing may follow them."""
        before, emit = form.after_trigger, partial(self._emit, "arguments")
        while True:
            if form.enveloped:
                yield from self._envelope()
                continue
            for word in form.words(before):
                yield from self._word(word)
            self._emit("name", name := (yield from self._name(form)))
            if isinstance(form.syntax, ArgumentTags):
                yield from self._tagged(form.syntax, self._functions.get(name, {}))
            elif form.syntax == "gemma":
                yield from self._gemma_object()
            else:
                yield from self._parameters() if form.dsml else self._object(emit)
            before = form.head

    def _name(self, form: ToolFormat) -> Reading[str]:
        """Reads the function's name, and passes over the model's id for the call."""
        if ending := form.words(form.middle):
            name = yield from self._word(ending[0])
        else:  # The arguments or the call's tail end it, and are still to be read.
            pieces: list[str] = []
            first = yield from self._until(pieces.append, "<", "{")
            name, self._text = "".join(pieces), first + self._text
        return (name.rsplit(form.call_id.before, 1)[0] if form.call_id else name).strip()

    def _envelope(self) -> Reading[None]:
        """Reads a call that is a JSON object. Arguments that come before the name wait for it,
        unless there is only one function."""
        early: list[str] = []
        yield from self._word('"')
        # An id is the last member of the call before.
        if (key := (yield from self._word('"'))) in ("type", "id"):
            yield from self._word(",")
            yield from self._word('"')
            key = yield from self._word('"')
        if key != "name" and len(self._functions) == 1:
            self._emit("name", *self._functions)
            yield from self._object(partial(self._emit, "arguments"))
            yield from self._word("}")
            return
        if key != "name":
            yield from self._object(early.append)
            yield from self._word('"name"')
        yield from self._word('"')
        self._emit("name", (yield from self._word('"')))
        if early:
            self._emit("arguments", "".join(early))
        else:
            yield from self._object(partial(self._emit, "arguments"))

    def _object(self, emit: Callable[[str], None]) -> Reading[None]:
        """Passes on the next JSON object."""
        yield from self._word("{")
        emit("{")
        yield from self._json(emit, "}")
        emit("}")

    def _json(self, emit: Callable[[str], None], end: str) -> Reading[None]:
        """Passes on JSON up to the character `end`, outside any string or object."""
        depth, in_string, escaped = 0, False, False
        while True:
            for at, letter in enumerate(self._text):
                if in_string:
                    in_string, escaped = escaped or letter != '"', not escaped and letter == "\\"
                    continue
                if letter == end and depth == 0:
                    return emit(self._take(at + 1)[:-1])
                in_string, depth = letter == '"', depth + (letter == "{") - (letter == "}")
            emit(self._take(len(self._text)))
            yield

    def _parameters(self) -> Reading[None]:
        """Reads DSML parameters, and passes them on as the arguments of a JSON object."""
        emit, comma = partial(self._emit, "arguments"), ""
        emit("{")
        # A call that was cut short stays here, so its arguments do not look complete.
        while (yield from self._until(lambda _: None, PARAMETER, "</")) == PARAMETER:
            name = yield from self._word('" string="')
            is_text = AS_TEXT.endswith((yield from self._word(">")) + ">")
            emit(f"{comma}{to_json(name)}: ")
            if is_text:
                yield from self._string(END_PARAMETER)
            else:
                yield from self._json(emit, END_PARAMETER[0])
            comma = ", "
        emit("}")

    def _tagged(self, tags: ArgumentTags, signature: dict[str, list[str]]) -> Reading[None]:
        """Reads arguments between tags, and passes them on as those of a JSON object."""
        emit, comma = partial(self._emit, "arguments"), ""
        emit("{")
        while (yield from self._until(lambda _: None, tags.key, "</")) == tags.key:
            name = yield from self._word(tags.end_key)
            types = signature.get(name, signature.get("", []))
            emit(f"{comma}{to_json(name)}: ")
            comma, endings = ", ", (tags.padding + tags.end_value, tags.end_value)
            pieces: list[str] = []
            if tags.value:
                yield from self._word(tags.value)
            yield from self._skips(tags.padding)
            if types == ["string"]:
                yield from self._string(*endings)
            elif "string" in types:
                yield from self._until(pieces.append, *endings)
                emit(_typed("".join(pieces), types, tags.constants))
            else:
                yield from self._json(pieces.append, tags.end_value[0])
                emit(tags.constants.get(text := "".join(pieces).strip(), text))
        emit("}")

    def _gemma_object(self) -> Reading[None]:
        """Reads an object in Gemma's notation, and passes it on as JSON."""
        emit, depth = partial(self._emit, "arguments"), 0
        while True:
            pieces: list[str] = []
            mark = yield from self._until(pieces.append, GEMMA_QUOTE, *GEMMA_PUNCTUATION)
            if word := "".join(pieces).strip():
                emit(to_json(word) if mark == ":" else word.replace(GEMMA_NULL, "null"))
            if mark == GEMMA_QUOTE:
                yield from self._string(GEMMA_QUOTE)
                continue
            emit(mark + " " * (mark in ",:"))
            if not (depth := depth + (mark == "{") - (mark == "}")):
                return

    def _string(self, *endings: str) -> Reading[None]:
        """Passes on bare text up to one of the endings as a JSON string."""
        emit = partial(self._emit, "arguments")
        emit('"')
        yield from self._until(lambda text: emit(to_json(text)[1:-1]), *endings)
        emit('"')

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _skips(self, *markers: str) -> Reading[bool]:
        """Consumes one of the markers if it comes next, and says whether it did."""
        while True:
            for marker in filter(self._text.startswith, markers):
                self._take(len(marker))
                return True
            if self._ended or not _may_begin(self._text, markers):
                return False
            yield

    def _word(self, marker: str) -> Reading[str]:
        """Returns the text up to the marker, in one piece."""
        pieces: list[str] = []
        yield from self._until(pieces.append, marker)
        return "".join(pieces)

    def _until(
        self, emit: Callable[[str], None], *markers: str, trim: bool = False
    ) -> Reading[str]:
        """Emits the text up to the first marker, and consumes and returns the marker. It holds back
        whatever may be a marker's beginning. With `trim`, white space before the marker is dropped.
        """
        blanks: list[str] = []  # held back apart from the text, so that they are searched once
        while True:
            text = self._text
            found = min(((text.index(m), m) for m in markers if m in text), default=None)
            starts = range(max(0, len(text) - max(map(len, markers))), len(text) + 1)
            if found:
                free = self._take(found[0])
            elif self._ended:
                free, trim = self._take(len(text)), False
            else:
                free = self._take(next(at for at in starts if _may_begin(text[at:], markers)))
            if (kept := free.rstrip() if trim else free) or not trim:
                emit("".join(blanks) + kept)
                blanks.clear()
            blanks.append(free[len(kept) :])
            if found:
                return self._take(len(found[1]))
            yield


def _typed(text: str, types: list[str], constants: Mapping[str, str]) -> str:
    """The JSON of a bare value: the text itself if it is JSON of another of the `types`, and
    otherwise a string."""
    written = constants.get(text, text)
    try:
        kind = value_type(msgspec.json.decode(written))
    except (msgspec.DecodeError, RecursionError):
        return to_json(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return written if fits and kind != "string" else to_json(text)


def _may_begin(text: str, markers: tuple[str, ...]) -> bool:
    return any(marker.startswith(text) for marker in markers)
