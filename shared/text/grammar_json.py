"""Spells the values of a JSON schema as rules of a grammar.

llguidance's own `%json` fixes the order of an object's keys. A model that writes a later key first
could then never go back to an earlier one, and the argument would be lost without a sign.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from baton.shared.protocol.messages import Schema
from baton.shared.text.call_syntax import BLANKS
from baton.shared.text.grammar_numbers import number_terminal
from baton.shared.text.grammar_patterns import JSON_CHARACTER, quoted_search, with_any_letters
from baton.shared.text.grammar_rules import Rules, fault_in
from baton.shared.text.grammar_schema import (
    Array,
    Constant,
    Node,
    Number,
    Object,
    String,
    UnenforceableError,
)

MAX_PATTERN = 4096  # characters
_BITS = 64  # in the parameter of a rule

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def builtin_json(schema: Schema) -> str:
    """llguidance's own rule for a schema. It enforces all of it or fails, and writes one line with
    the keys in the schema's order."""
    return f"%json {json.dumps({'x-guidance': _ONE_LINE} | schema)}"


@dataclass(frozen=True)
class Style:
    strict: bool  # Otherwise what cannot be checked is passed over.
    # A model that has not seen the schema is led through it: keys come in order, spacing is fixed,
    # and formats hold. Otherwise the model may write a value in any way.
    leading: bool = False


class JsonWriter:
    """Writes the rules for JSON values. A method returns an expression, and adds its rules."""

    def __init__(self, rules: Rules, style: Style) -> None:
        self._rules = rules
        self.style = style
        self._values: dict[Node, str] = {}
        self._character = rules.terminal(f"/{JSON_CHARACTER}/")
        self._fault_in = functools.cache(fault_in)

    def value(self, node: Node) -> str:
        if node not in self._values:
            if not node.shapes:
                raise UnenforceableError("nothing matches it")
            self._values[node] = name = self._rules.name()
            self._rules.add(name, " | ".join(self._options(node)))
        return self._values[node]

    def members(
        self, shape: Object, member: Callable[[str | None, Node], str], separator: str
    ) -> str:
        """An object's members. `member` spells one, given its name or None for an undeclared one.

        The rules carry a parameter, which has a bit for each member that has been written. Where
        the order is fixed, it is the number of the next member instead.
        """
        rules, required = self._rules, shape.required
        names = [name for name, node in shape.properties.items() if node.shapes or name in required]
        free = [member(None, shape.others)] if shape.others.shapes else []
        ordered = self.style.leading or (self.style.strict and len(required) > _BITS)
        if ordered:
            steps, complete, unfinished = _in_order(names, required)
        else:
            names.sort(key=lambda name: name not in required)
            free += [member(name, shape.properties[name]) for name in names[_BITS:]]
            names = names[:_BITS]
            steps, complete, unfinished = _in_any_order(names, required)
        other = rules.either(free) if free else ""
        others = f"({separator} {other})*" if other else ""
        if not names:
            return f"({other} {others})?" if other else '""'
        declared, after, rest = rules.name(), rules.name(), rules.name()
        options = (
            f"{member(name, shape.properties[name])} {after}::{step} %if {allowed}"
            for name, (allowed, step) in zip(names, steps, strict=True)
        )
        rules.add(f"{declared}::_", "\n | ".join(options))
        more = f"{separator} {declared}::_ %if {unfinished}"
        if self.style.leading:  # Undeclared members come last.
            rules.add(f"{after}::_", f'"" {others} %if {complete}\n | {more}')
            starts = [f"{other} {others}"] if other and not required else []
        else:
            rules.add(f"{after}::_", f"{others} {rest}::_")
            rules.add(f"{rest}::_", f'"" %if {complete}\n | {more}')
            starts = [f"{other} {after}::0"] if other else []
        return rules.either([f"{declared}::0", *starts, *([] if required else ['""'])])

    def enforceable(self, expression: str, what: str) -> bool:
        """Whether an expression compiles. If it does not, a strict schema is refused."""
        fault = self._fault_in(expression) if len(expression) < 2 * MAX_PATTERN else "too long"
        if fault and self.style.strict:
            raise UnenforceableError(f"{what} is not supported in a strict schema")
        return not fault

    def patterns(self, shape: String) -> list[str]:
        """Unless they are strict, patterns have the widest meaning that a client may give them."""
        return list(shape.patterns if self.style.strict else map(with_any_letters, shape.patterns))

    def _options(self, node: Node) -> list[str]:
        terminals, options = [], []
        for shape in node.shapes:
            if isinstance(shape, Constant):
                terminals.append(_constant(shape.value))
            elif isinstance(shape, Array):
                options.append(self._array(shape))
            elif isinstance(shape, Object):
                options.append(self._object(shape))
            elif isinstance(shape, Number):
                options.append(self._multiple(shape) or self._number(shape))
            else:
                options.append(
                    self._with_any_escapes(shape)
                    or self._builtin_string(shape)
                    or self._string(shape)
                )
        return options + ([self._rules.terminal(" | ".join(terminals))] if terminals else [])

    def _mark(self, mark: str) -> str:
        """Punctuation with the white space that may surround it."""
        if self.style.leading:
            return json.dumps(mark + " " * (mark in ",:"))
        before, after = BLANKS * (mark not in "[{"), BLANKS * (mark not in "]}")
        return self._rules.terminal(f"/{before}{re.escape(mark)}{after}/")

    def _object(self, shape: Object) -> str:
        def member(name: str | None, node: Node) -> str:
            return f"{self._key(shape, name)} {self.value(node)}"

        members = self.members(shape, member, self._mark(","))
        return f"{self._mark('{')} {members} {self._mark('}')}"

    def _key(self, shape: Object, name: str | None) -> str:
        """A member's name, or any that is not declared, and the colon after it."""
        if name is not None:
            key = _constant(name)
        elif shape.properties:
            key = f"{self._string(String())} & ~({' | '.join(map(_constant, shape.properties))})"
        else:
            key = self._string(String())
        return f"{self._rules.terminal(key)} {self._mark(':')}"

    def _array(self, shape: Array) -> str:
        comma, first = self._mark(","), shape.first
        if not first and shape.most != 0:
            first = (shape.others,)
        items = ""
        if shape.most is None or shape.most > len(first):
            most = "" if shape.most is None else shape.most - len(first)
            fewest = max(0, shape.fewest - len(first))
            items = f"({comma} {self.value(shape.others)}){{{fewest},{most}}}"
        for at, node in reversed(list(enumerate(first))):
            items = f"{comma if at else ''} {self.value(node)} {items}"
            items = items if at < shape.fewest else f"{self._rules.define(items)}?"
        return f"{self._mark('[')} {items} {self._mark(']')}"

    def _number(self, shape: Number) -> str:
        return self._rules.terminal(number_terminal(shape.integer, shape.low, shape.high))

    def _multiple(self, shape: Number) -> str | None:
        """llguidance checks multiples, but only in one notation, which suits integers alone."""
        style = self.style
        if not shape.multiples or not (shape.integer or style.strict or style.leading):
            return None
        schema: Schema = {"type": "integer" if shape.integer else "number"}
        schema["allOf"] = [{"multipleOf": each} for each in shape.multiples]
        for keyword, bound in (("minimum", shape.low), ("maximum", shape.high)):
            if bound:
                keyword = f"exclusive{keyword.title()}" if bound.exclusive else keyword
                schema[keyword] = float(bound.value)
        rule = builtin_json(schema)
        return self._rules.define(rule) if self.enforceable(rule, "this multipleOf") else None

    def _string(self, shape: String) -> str:
        longest = "" if shape.longest is None else shape.longest
        return self._rules.terminal(rf'"\"" {self._character}{{{shape.shortest},{longest}}} "\""')

    def _with_any_escapes(self, shape: String) -> str | None:
        """The terminal of a string with patterns that the model may spell with any escapes."""
        if self.style.strict or self.style.leading or not shape.patterns:
            return None
        searches = []
        for pattern in self.patterns(shape):
            search = quoted_search(pattern) if len(pattern) < MAX_PATTERN else None
            if not search or self._fault_in(search):
                return None
            searches.append(search)
        if shape.shortest or shape.longest is not None:
            searches.append(self._string(shape))
        return self._rules.terminal(" & ".join(searches))

    def _builtin_string(self, shape: String) -> str | None:
        """The rule of a string with patterns or formats, if any of them can be checked. JSON Schema
        takes a format for a mere remark, and most are stricter here than in the client's code."""
        formats = shape.formats if self.style.strict or self.style.leading else ()
        wanted = [("pattern", each) for each in self.patterns(shape)]
        wanted += [("format", each) for each in formats]
        schema: Schema = {"type": "string", "minLength": shape.shortest}
        schema |= {} if shape.longest is None else {"maxLength": shape.longest}
        checks: list[Schema] = []
        for keyword, value in wanted:
            rule = builtin_json(schema | {"allOf": [*checks, {keyword: value}]})
            if self.enforceable(rule, f"the {keyword} {value[:100]!r}"):
                checks.append({keyword: value})
        return self._rules.define(builtin_json(schema | {"allOf": checks})) if checks else None


# For each member, the condition under which it may come and the parameter after it. Then the
# conditions that no required member is missing, and that some member may still come.
_Steps = tuple[list[tuple[str, str]], str, str]


def _in_any_order(names: list[str], required: frozenset[str]) -> _Steps:
    """The required names come first in `names`."""
    steps = [(f"bit_clear({at})", f"set_bit({at})") for at in range(len(names))]
    complete = f"is_ones([0:{min(len(required), _BITS)}])" if required else "true"
    return steps, complete, f"not(is_ones([0:{len(names)}]))"


def _in_order(names: list[str], required: frozenset[str]) -> _Steps:
    steps, earliest = [], 0
    for at, name in enumerate(names):
        steps.append((f"and(ge(_, {earliest}), le(_, {at}))", str(at + 1)))
        earliest = at + 1 if name in required else earliest
    return steps, f"ge(_, {earliest})", f"lt(_, {len(names)})"


def _constant(value: bool | int | float | str | None) -> str:
    """A terminal's expression for the usual ways to write a value."""
    if isinstance(value, str):
        if re.fullmatch(r"[\w .-]*", value, re.ASCII):
            return json.dumps(f'"{value}"')
        return f'/"{"".join(map(_spellings, value))}"/'
    if value is None or isinstance(value, bool):
        return json.dumps(json.dumps(value))
    whole, _, fraction = f"{Decimal(repr(value)):f}".partition(".")
    ending = rf"\.{fraction}0*" if (fraction := fraction.rstrip("0")) else r"(\.0+)?"
    return f'/{whole}{ending}/ | "{value!r}"'


def _spellings(character: str) -> str:
    """A regex for a character within a JSON string: itself, or any of its escapes."""
    if character.isascii() and character.isalnum():
        return character
    units = character.encode("utf-16-be").hex(" ", 2).split()
    options = ["".join(rf"\\u(?i:{unit})" for unit in units)]
    plain = {json.dumps(character, ensure_ascii=False)[1:-1], *["\\/"] * (character == "/")}
    options += ["".join(rf"\x{{{ord(each):x}}}" for each in text) for text in sorted(plain)]
    return f"({'|'.join(options)})"
