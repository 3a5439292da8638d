"""Reads a user's file of JSON records: one array, or one record after another as in JSONL."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from baton.shared.errors import SetupError

T = TypeVar("T")
_SPACE = re.compile(r"[\s\ufeff]*")  # Concatenated files may have a BOM in the middle.


class _BadRecordError(Exception):
    def __init__(self, offset: int, reason: str) -> None:
        super().__init__(reason)
        self.offset = offset


def read_records(path: Path, kind: type[T]) -> list[T]:
    text = _read_text(path)
    try:
        records = [_converted(value, kind, offset) for offset, value in _values(text)]
    except _BadRecordError as error:
        line = text.count("\n", 0, error.offset) + 1
        raise SetupError(f"{path}, line {line}: {error}.") from None
    if not records:
        raise SetupError(f"{path} holds no records.")
    return records


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8. Save it as that.") from None


def _values(text: str) -> Iterator[tuple[int, object]]:
    """Yields each record's offset in `text`, and its parsed value."""

    def skip_space(start: int) -> int:
        space = _SPACE.match(text, start)
        return space.end() if space else start

    decoder, at = json.JSONDecoder(), skip_space(0)
    if is_array := text.startswith("[", at):
        at = skip_space(at + 1)
    while at < len(text) and not (is_array and text[at] == "]"):
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _BadRecordError(at, f"the record is not valid JSON ({error})") from None
        yield at, value
        at = skip_space(end)
        at = skip_space(at + text.startswith(",", at))
    if is_array and (at == len(text) or skip_space(at + 1) < len(text)):
        raise _BadRecordError(at, "the file does not end where its array does")


def _converted(value: object, kind: type[T], offset: int) -> T:
    try:
        record = msgspec.convert(value, kind, strict=False)
        msgspec.json.encode(record)
    except msgspec.ValidationError as error:
        raise _BadRecordError(offset, str(error)) from None
    except UnicodeEncodeError:
        raise _BadRecordError(offset, "the record holds half of a surrogate pair") from None
    return record
