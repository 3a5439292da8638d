"""vLLM's flag syntax on top of argparse."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NoReturn, TypeVar

import msgspec

from baton.shared.errors import SetupError

T = TypeVar("T")
Number = TypeVar("Number", int, float)

SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": False}
_SHORT_DOTTED = re.compile(r"-[a-z]c\.")  # such as -cc.mode=3


class UsageError(SetupError):
    """The flags of `command` cannot be parsed."""

    def __init__(self, command: str, message: str) -> None:
        super().__init__(message)
        self.command = command


class Parser(argparse.ArgumentParser):
    """Unlike argparse's own, it raises an error and does not end the process."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(self.prog, message)

    def subparser(self, command: Sequence[str]) -> "Parser":
        """Returns the parser of a command such as `["bench", "serve"]`."""
        if not command:
            return self
        (commands,) = (a for a in self._actions if isinstance(a, argparse._SubParsersAction))
        inner: Parser = commands.choices[command[0]]
        return inner.subparser(command[1:])


def normalize(words: Sequence[str]) -> list[str]:
    """Spells flags with dashes, and turns `--flag.key=value` into `--flag={"key": value}`."""
    result: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if not (word.startswith("--") or _SHORT_DOTTED.match(word)):
            result.append(word)
            continue
        name, equals, value = word.partition("=")
        flag, *keys = name.split(".")
        flag = flag.replace("_", "-")
        if flag.endswith("-args") and not equals:  # Its value is flags, which argparse would parse.
            equals, value = "=", next(remaining, "")
        if keys:
            text = value if equals else next(remaining, "")
            nested = text.split(",") if name.endswith("+") else _json_or_text(text)
            for key in reversed(keys):
                nested = {key.removesuffix("+").replace("-", "_"): nested}
            equals, value = "=", json.dumps(nested)
        result.append(flag + equals + value)
    return result


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


class JsonFlag(argparse.Action):
    """A JSON object. Later uses of the flag, dotted ones included, add to earlier ones."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        value = _json_or_text(values)
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, f"{values!r} is not a JSON object")
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest), value))


def typed(value: object, kind: type[T], flag: str) -> T:
    """Validates a JSON flag's value, in which "32" may stand for 32 and "True" for true."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{flag}: {error}.") from None


def bounded(
    kind: type[Number], low: float, high: float = math.inf, open_below: bool = False
) -> Callable[[str], Number]:
    """An argparse type for a number from `low` to `high`."""

    def parse(text: str) -> Number:
        value = kind(text)
        if not low <= value <= high or (open_below and value == low):
            limits = f"{'above' if open_below else 'at least'} {low:g}"
            limits += f" and at most {high:g}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text} must be {limits}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def byte_size(text: str) -> int:
    """An argparse type. Its units are powers of 1024. A bare number would be ambiguous."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(?:I?B)?", text.upper())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 100G")
    return math.ceil(float(found[1]) * (1024 << 10 * "KMGT".index(found[2])))


def suffixed_count(text: str) -> int:
    """An argparse type for a count that may have a suffix: 1k is 1,000, and 1K is 1,024."""
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text.strip())):
        return count(text)
    number, suffix = filter(None, parts.groups())
    unit = (1000 if suffix.islower() else 1024) ** (1 + "kmgt".index(suffix.lower()))
    return count(str(int(Decimal(number) * unit)))


def count_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else suffixed_count(text)


count = bounded(int, 1)
port = bounded(int, 0, 65535)
positive = bounded(float, 0, open_below=True)
