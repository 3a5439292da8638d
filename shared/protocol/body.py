"""Parses a request's bytes into JSON that is safe to handle, and converts that to typed values."""

import json
import math
import re
from typing import Any, TypeVar

import msgspec

from baton.shared.protocol import large_json
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_LIST_LENGTH, MAX_PROMPT_TOKENS
from baton.shared.protocol.pacing import Steps, at_once

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_FIELDS = 1024  # at the top level
MAX_VALUES = 200_000  # Lists of integers, which is what token ids are, count as one.
_MAX_INTEGERS = MAX_PROMPT_TOKENS + MAX_VALUES
_ONE_STEP = 1 << 17  # So many characters are parsed, or integers checked, in a few milliseconds.

T = TypeVar("T")
Body = dict[str, Any]


def parse_body(data: bytes) -> Body:
    """Returns the JSON object without its null fields, since null means absent."""
    return at_once(parse_body_in_steps(data))


def parse_body_in_steps(data: bytes) -> Steps[Body]:
    try:
        body = yield from _parse(data.decode(json.detect_encoding(data)))
    except RecursionError:
        raise ApiError(f"The body is nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return (yield from _checked(body))


def checked_body(body: Body) -> Body:
    """Does for an object that is parsed already what `parse_body` does for bytes."""
    return at_once(_checked(body))


def embedded_object(text: str) -> Body | None:
    """Parses JSON that a body holds as a string. None unless it is an object within the limits."""
    try:
        value = at_once(_parse(text))
        if not isinstance(value, dict):
            return None
        at_once(_check_values(value))
    except (ValueError, RecursionError, ApiError):
        return None
    return value


class _Tally:
    """Counts what a body holds, and refuses it as soon as it is past a limit."""

    def __init__(self) -> None:
        self._values = self._integers = 0

    def add(self, field: str, depth: int, values: int, integers: int) -> None:
        self._values += values
        self._integers += integers
        if depth > MAX_DEPTH + 1:
            problem = f"is nested more than {MAX_DEPTH} levels deep"
        elif self._values > MAX_VALUES:
            problem = f"brings the body to more than {MAX_VALUES:,} values"
        elif self._integers > _MAX_INTEGERS:
            problem = f"holds more than {MAX_PROMPT_TOKENS:,} token ids. Send several requests"
        else:
            return
        name = field.encode(errors="replace").decode()
        raise ApiError(f"{name or 'The body'} {problem}.", name or None)


def _parse(text: str) -> Steps[Any]:
    if len(text) <= _ONE_STEP:
        return json.loads(text)
    return (yield from large_json.parse(text, _Tally().add))


def _checked(body: Body) -> Steps[Body]:
    if len(body) > MAX_FIELDS:
        raise ApiError(f"The body has {len(body):,} fields, but it may have {MAX_FIELDS:,}.")
    yield from _check_values(body)
    return {name: value for name, value in body.items() if value is not None}


def _check_values(body: Body) -> Steps[None]:
    """Refuses what Python's parser lets through, but JSON, UTF-8 or msgpack cannot carry."""
    if not all(map(_is_text, body)):
        raise ApiError("The name of a field holds a lone surrogate.")
    tally = _Tally()
    for name, whole in body.items():
        field, pending = name[:100], [(whole, 1)]
        while pending:
            yield
            value, depth = pending.pop()
            if isinstance(value, float) and not math.isfinite(value):
                raise ApiError(f"{field} must hold finite numbers only.", field)
            if isinstance(value, str) and not _is_text(value):
                raise ApiError(f"{field} holds a lone surrogate, which is not text.", field)
            if not isinstance(value, list | dict):
                continue
            items = [*value, *value.values()] if isinstance(value, dict) else value
            if len(items) > MAX_LIST_LENGTH:
                message = f"{field} holds a list of more than {MAX_LIST_LENGTH:,} items."
                raise ApiError(message, field)
            if (yield from _are_integers(items)):
                tally.add(field, depth + 1, 0, len(items))
            else:
                tally.add(field, depth + 1, len(items), 0)
                pending += [(item, depth + 1) for item in items]


def _are_integers(items: list[Any]) -> Steps[bool]:
    for start in range(0, len(items), _ONE_STEP):
        if set(map(type, items[start : start + _ONE_STEP])) != {int}:
            return False
        yield
    return True


def _is_text(value: str) -> bool:
    try:
        return value.isascii() or bool(value.encode())
    except UnicodeEncodeError:
        return False


def convert(value: object, kind: type[T], field: str = "") -> T:
    """Validates `value`, or raises a 400. `field` is its name if it is not the whole body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `")
        path = (field + path.rpartition("$")[2].rstrip("`")).lstrip(".")
        if not path and (missing := re.search("missing required field `(.+)`", reason)):
            raise ApiError(f"{missing[1]} is required.", missing[1]) from None
        param = re.split(r"[.\[]", path)[0] or None
        raise ApiError(f"{path or 'body'}: {reason[:200]}", param) from None
