"""Applies a table of vLLM's flags: parses those that Baton lacks, and drops or refuses each."""

import argparse
import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from baton.shared.errors import SetupError

log = logging.getLogger(__name__)

_ENTRY = re.compile(r"(--[\w.-]+)(?:,(-\w+))?(?:(!?=)(\S+))?")
_ASKS_NOTHING = "That value asks for nothing that Baton lacks."


class UnsupportedError(SetupError):
    """`flag` asks for a feature that is missing. Only a `value` from the table is ever quoted,
    since any other may be a secret."""

    def __init__(self, flag: str, value: str, reason: str) -> None:
        super().__init__(f"{f'{flag} {value}'.strip()} is not supported. {reason}")
        self.flag, self.reason = flag, reason


@dataclass(frozen=True)
class Rule:
    """One entry of a table, which vllm_table.py explains."""

    flag: str
    alias: str | None
    nargs: int | str | None  # as for argparse
    only: tuple[str, ...]
    unless: tuple[str, ...]
    reason: str
    refuses: bool

    @classmethod
    def of(cls, entry: str, reason: str, refuses: bool) -> "Rule":
        parts = _ENTRY.fullmatch(entry)
        assert parts, entry
        flag, alias, sign, text = parts.groups()
        values = () if text in (None, "*", "...") else tuple(text.split("|"))
        only, unless = (values, ()) if sign == "=" else ((), values)
        nargs: int | str | None = 0 if text is None else "*" if text == "..." else None
        return cls(flag, alias, nargs, only, unless, reason, refuses)

    def asks_nothing(self, value: object) -> bool:
        is_off = value is False if self.nargs == 0 else value in ("", "{}", [], {})
        return is_off or _is_among(value, self.unless)


@dataclass(frozen=True)
class Table:
    """What becomes of one vLLM command's flags. Each key of the two mappings is an explanation for
    the user, and its value lists the entries that it explains."""

    implemented: str
    without_effect: Mapping[str, str]
    missing: Mapping[str, str]

    @cached_property
    def rules(self) -> dict[str, list[Rule]]:
        """Each flag's rules, of which the first that fits a value applies."""
        found = defaultdict(list)
        for groups, refuses in (self.without_effect, False), (self.missing, True):
            for reason, entries in groups.items():
                for entry in entries.split():
                    rule = Rule.of(entry, reason, refuses)
                    found[rule.flag].append(rule)
        return dict(found)

    def define(self, parser: argparse.ArgumentParser) -> None:
        """Adds the table's flags and values to Baton's own, which must come first. --help leaves
        them out."""
        own = {flag: action for action in parser._actions for flag in action.option_strings}
        add = parser.add_argument_group().add_argument
        for flag, (first, *others) in self.rules.items():
            if (action := own.get(flag)) and action.choices:
                action.metavar = action.metavar or f"{{{','.join(action.choices)}}}"
                more = (value for rule in (first, *others) for value in rule.only)
                action.choices = [*action.choices, *more]
            elif "." not in flag:
                how: dict[str, Any] = {"nargs": first.nargs}
                if first.nargs == 0:
                    negative = flag.startswith("--no-")
                    how = {"action": "store_true" if negative else argparse.BooleanOptionalAction}
                spellings = filter(None, (flag, first.alias))
                add(*spellings, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)

    def spelt_out(self, word: str, parser: argparse.ArgumentParser) -> str:
        """vLLM takes any beginning that fits only one of its flags, such as --tensor-parallel. A
        flag of `parser` stands for itself, and Baton's own flags cannot be shortened."""
        start, equals, value = word.partition("=")
        if not start.startswith("--") or start in parser._option_string_actions:
            return word
        flags = {*self.implemented.split(), *(flag for flag in self.rules if "." not in flag)}
        fitting = [flag for flag in flags if flag.startswith(start)]
        return fitting[0] + equals + value if len(fitting) == 1 else word

    def is_foreign(self, name: str) -> bool:
        """Whether the flag that is stored as `name` is one of vLLM's that Baton does not have."""
        return any(not rule.only for rule in self.rules.get(_flag(name), ()))

    def sift(self, given: argparse.Namespace) -> argparse.Namespace:
        """Returns the flags that take effect, or raises an `UnsupportedError`. A value without
        effect becomes None, and such a key is left out."""
        kept = {name: self._kept(_flag(name), value) for name, value in vars(given).items()}
        return argparse.Namespace(**kept)

    def log_unused(self, given: argparse.Namespace) -> None:
        """Logs one line for all the flags that have no effect for the same reason."""
        unused = defaultdict(list)
        for name, whole in vars(given).items():
            for flag, value in _with_keys(_flag(name), whole):
                if rule := self._rule(flag, value):
                    reason = _ASKS_NOTHING if rule.refuses else rule.reason
                    unused[reason].append(_as_given(rule, value))
        for reason, flags in unused.items():
            log.info("Without effect: %s. %s", ", ".join(flags), reason)

    def _kept(self, flag: str, value: Any) -> Any:
        if rule := self._rule(flag, value):
            if rule.refuses and not rule.asks_nothing(value):
                raise UnsupportedError(flag, str(value) if rule.only else "", rule.reason)
            return None
        if not (isinstance(value, dict) and any(f.startswith(f"{flag}.") for f in self.rules)):
            return value
        kept = {key: self._kept(f"{flag}.{key}", inner) for key, inner in value.items()}
        return {key: inner for key, inner in kept.items() if inner is not None}

    def _rule(self, flag: str, value: object) -> Rule | None:
        rules = () if value is None else self.rules.get(flag, ())
        fitting = (rule for rule in rules if not rule.only or _is_among(value, rule.only))
        return next(fitting, None)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_keys(flag: str, value: object) -> Iterator[tuple[str, object]]:
    yield flag, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _with_keys(f"{flag}.{key}", inner)


def _as_given(rule: Rule, value: object) -> str:
    if rule.nargs == 0 and value is False:
        return f"--no-{rule.flag.removeprefix('--')}"
    return f"{rule.flag} {value}" if _is_among(value, rule.only + rule.unless) else rule.flag


def _is_among(value: object, texts: tuple[str, ...]) -> bool:
    """Whether a value is one of the table's texts, ignoring case and the form of a number."""
    text = str(value).lower()
    with contextlib.suppress(ValueError):
        text = f"{float(text):g}"
    return text in map(str.lower, texts)
