"""Parses a request's bytes into JSON that is safe to handle, and converts that to typed values."""

import json
import math
import re
from typing import Any, TypeVar

import msgspec

from baton.shared.protocol.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # Lists of integers, which is what token ids are, count as one.

T = TypeVar("T")
Body = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_body(data: bytes) -> Body:
    """Returns the JSON object without its null fields, since null means absent."""
    try:
        body = json.loads(data)
    except RecursionError:
        raise ApiError(f"The body is nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return checked_body(body)


def checked_body(body: Body) -> Body:
    """Does for an object that is parsed already what `parse_body` does for bytes."""
    _check_values(body)
    return {name: value for name, value in body.items() if value is not None}


def _check_values(body: Body) -> None:
    """Refuses what Python's parser lets through, but JSON, UTF-8 or msgpack cannot carry."""
    if any(map(_SURROGATE.search, body)):
        raise ApiError("The name of a field holds a lone surrogate.")
    pending = [(name[:100], value, 1) for name, value in body.items()]
    seen = 0
    while pending:
        field, value, depth = pending.pop()
        if isinstance(value, float) and not math.isfinite(value):
            raise ApiError(f"{field} must hold finite numbers only.", field)
        if isinstance(value, str) and _SURROGATE.search(value):
            raise ApiError(f"{field} holds a lone surrogate, which is not text.", field)
        if not isinstance(value, list | dict):
            continue
        if depth > MAX_DEPTH:
            raise ApiError(f"{field} is nested more than {MAX_DEPTH} levels deep.", field)
        items = [*value, *value.values()] if isinstance(value, dict) else value
        if set(map(type, items)) != {int}:
            seen += len(items)
            if seen > MAX_VALUES:
                raise ApiError(f"{field} holds more than {MAX_VALUES:,} values.", field)
            pending.extend((field, item, depth + 1) for item in items)


def embedded_object(text: str) -> Body | None:
    """Parses JSON that a body holds as a string. None unless it is an object within the limits."""
    try:
        value = json.loads(text)
        if not isinstance(value, dict):
            return None
        _check_values(value)
    except (ValueError, RecursionError, ApiError):
        return None
    return value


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
