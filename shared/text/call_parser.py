"""Reads tool calls as they arrive, and passes their arguments on as JSON. Calls need no checking,
because a grammar made them."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from baton.shared.protocol.events import PartKind
from baton.shared.protocol.task import Signatures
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
from baton.shared.text.scanner import Reading, Scanner

_UNTAGGED = re.compile(untagged_opening(r'[^"]+'))
_UNTAGGED_STARTS = '{"name":"', '{"type":"function","name":"'  # without white space
_LONGEST_OPENING = 1000  # characters


class CallParser:
    def __init__(
        self, scanner: Scanner, emit: Callable[[PartKind, str], None], functions: Signatures
    ) -> None:
        self._scan = scanner
        self._emit = emit
        self._functions = functions

    def comes_untagged(self) -> Reading[bool]:
        """Whether a call without a trigger comes next. It consumes nothing."""
        while not (opening := _UNTAGGED.match(self._scan.text)):
            start = "".join(self._scan.text.split())
            possible = any(each.startswith(start[: len(each)]) for each in _UNTAGGED_STARTS)
            if self._scan.ended or not possible or len(self._scan.text) > _LONGEST_OPENING:
                return False
            yield
        return opening["name"] in self._functions

    def read(self, form: ToolFormat) -> Reading[None]:
        """Reads tool calls. It never returns, because nothing may follow them."""
        before, emit = form.after_trigger, partial(self._emit, "arguments")
        while True:
            if form.enveloped:
                yield from self._envelope()
                continue
            for word in form.words(before):
                yield from self._scan.word(word)
            self._emit("name", name := (yield from self._name(form)))
            if isinstance(form.syntax, ArgumentTags):
                yield from self._tagged(form.syntax, self._functions.get(name, {}))
            elif form.syntax == "gemma":
                yield from self._gemma_object()
            else:
                yield from self._parameters() if form.dsml else self.json_object(emit)
            before = form.head

    def _name(self, form: ToolFormat) -> Reading[str]:
        """Reads the function's name, and passes over the model's id for the call."""
        if ending := form.words(form.middle):
            name = yield from self._scan.word(ending[0])
        else:  # The arguments or the call's tail end it, and are still to be read.
            pieces: list[str] = []
            first = yield from self._scan.until(pieces.append, "<", "{")
            name, self._scan.text = "".join(pieces), first + self._scan.text
        return (name.rsplit(form.call_id.before, 1)[0] if form.call_id else name).strip()

    def _envelope(self) -> Reading[None]:
        """Reads a call that is a JSON object. Arguments that come before the name wait for it,
        unless there is only one function."""
        early: list[str] = []
        yield from self._scan.word('"')
        # An id is the last member of the call before.
        if (key := (yield from self._scan.word('"'))) in ("type", "id"):
            yield from self._scan.word(",")
            yield from self._scan.word('"')
            key = yield from self._scan.word('"')
        if key != "name" and len(self._functions) == 1:
            self._emit("name", *self._functions)
            yield from self.json_object(partial(self._emit, "arguments"))
            yield from self._scan.word("}")
            return
        if key != "name":
            yield from self.json_object(early.append)
            yield from self._scan.word('"name"')
        yield from self._scan.word('"')
        self._emit("name", (yield from self._scan.word('"')))
        if early:
            self._emit("arguments", "".join(early))
        else:
            yield from self.json_object(partial(self._emit, "arguments"))

    def json_object(self, emit: Callable[[str], None]) -> Reading[None]:
        """Passes on the next JSON object."""
        yield from self._scan.word("{")
        emit("{")
        yield from self._json(emit, "}")
        emit("}")

    def _json(self, emit: Callable[[str], None], end: str) -> Reading[None]:
        """Passes on JSON up to the character `end`, outside any string or object."""
        depth, in_string, escaped = 0, False, False
        while True:
            for at, letter in enumerate(self._scan.text):
                if in_string:
                    in_string, escaped = escaped or letter != '"', not escaped and letter == "\\"
                    continue
                if letter == end and depth == 0:
                    return emit(self._scan.take(at + 1)[:-1])
                in_string, depth = letter == '"', depth + (letter == "{") - (letter == "}")
            emit(self._scan.take(len(self._scan.text)))
            yield

    def _parameters(self) -> Reading[None]:
        """Reads DSML parameters, and passes them on as the arguments of a JSON object."""
        emit, comma = partial(self._emit, "arguments"), ""
        emit("{")
        # A call that was cut short stays here, so its arguments do not look complete.
        while (yield from self._scan.until(lambda _: None, PARAMETER, "</")) == PARAMETER:
            name = yield from self._scan.word('" string="')
            is_text = AS_TEXT.endswith((yield from self._scan.word(">")) + ">")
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
        while (yield from self._scan.until(lambda _: None, tags.key, "</")) == tags.key:
            name = yield from self._scan.word(tags.end_key)
            types = signature.get(name, signature.get("", []))
            emit(f"{comma}{to_json(name)}: ")
            comma, endings = ", ", (tags.padding + tags.end_value, tags.end_value)
            pieces: list[str] = []
            if tags.value:
                yield from self._scan.word(tags.value)
            yield from self._scan.skips(tags.padding)
            if types == ["string"]:
                yield from self._string(*endings)
            elif "string" in types:
                yield from self._scan.until(pieces.append, *endings)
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
            mark = yield from self._scan.until(pieces.append, GEMMA_QUOTE, *GEMMA_PUNCTUATION)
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
        yield from self._scan.until(lambda text: emit(to_json(text)[1:-1]), *endings)
        emit('"')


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
