"""Writes the grammar of an answer, in llguidance's dialect of Lark."""

import itertools
import json
from collections.abc import Callable, Iterable

from llguidance import regex_to_lark

from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.messages import Function, Schema
from baton.shared.protocol.task import OutputFormat, Reasoning
from baton.shared.text.reasoning import END_THINK, THINK
from baton.shared.text.tool_formats import (
    AS_JSON,
    AS_TEXT,
    END_PARAMETER,
    PARAMETER,
    TOOL_FORMATS,
    ToolFormat,
)

# Splits a text into the ids of its special tokens and the text between them.
Pieces = Callable[[str], list[str | int]]

# JSON may be spaced in only one way, so that a weak model cannot pad an answer for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_PLAIN_STRING = {"type", "title", "description", "default", "examples"}


class GrammarBuilder:
    """Builds one grammar. Its private methods return expressions, and add the rules they need."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self._numbers = itertools.count()

    def source(
        self, form: OutputFormat, constraint: Constraint | None, tools: ToolUse | None
    ) -> str:
        reasoning = self._reasoning(form.reasoning)
        answer = self._constrained(constraint) if constraint else "TEXT?"
        if tools and form.tool_format:
            calls = TOOL_FORMATS[form.tool_format]
            answer = self._with_calls(answer, form.constrained, calls, tools)
        return "\n".join([*self._rules, f"start: {reasoning} {answer}"])

    def _define(self, body: str, stem: str = "rule", options: str = "") -> str:
        """Adds a rule and returns its name. A `stem` in capitals makes it a terminal."""
        name = f"{stem}{next(self._numbers)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _either(self, options: Iterable[str]) -> str:
        return self._define(" | ".join(options))

    def _literal(self, text: str) -> str:
        return _spelled(self._pieces(text))

    def _through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`. That may also be spelled out in
        ordinary tokens, which the parser cannot tell from the special token."""
        options = [self._define(f"TEXT {json.dumps(marker)}", options="[lazy]")]
        first, *rest = self._pieces(marker)
        if isinstance(first, int):
            options.append(f"TEXT? {_spelled([first, *rest])}")
        elif rest:
            options.append(f"{self._define(f'TEXT {json.dumps(first)}', 'LEAD')} {_spelled(rest)}")
        return self._either(options)

    def _reasoning(self, reasoning: Reasoning) -> str:
        if reasoning == "none":
            return ""
        rest = f"{self._through(END_THINK)} SPACE?"
        return rest if reasoning == "begun" else f"({self._literal(THINK)} {rest})?"

    def _with_calls(self, content: str, constrained: bool, form: ToolFormat, tools: ToolUse) -> str:
        triggers, calls = form.triggers, self._calls(form, tools)
        if tools.required or constrained:
            calls = f"{self._either(map(self._literal, triggers))} {calls}"
            return calls if tools.required else self._either([content, calls])
        # Without a reasoning parser, the reasoning's tags are ordinary parts of the prose.
        tags = [piece for piece in self._pieces(THINK + END_THINK) if isinstance(piece, int)]
        earlier = f"(TEXT? {self._either(_spelled([tag]) for tag in tags)})*" if tags else ""
        calls = f"{self._either(map(self._through, triggers))} {calls}"
        return f"{earlier} {self._either([content, calls])}"

    def _constrained(self, constraint: Constraint) -> str:
        if constraint.schema is not None:
            return self._json(constraint.schema, strict=True)
        if constraint.regex is not None:
            return f"/{regex_to_lark(constraint.regex)}/" if constraint.regex else '""'
        return self._define(" | ".join(map(json.dumps, constraint.choices)), "CHOICE")

    def _json(self, schema: Schema, strict: bool) -> str:
        options = _SPACING if strict else _SPACING | _LENIENT
        return self._define(f"%json {json.dumps({'x-guidance': options} | schema)}")

    def _calls(self, form: ToolFormat, tools: ToolUse) -> str:
        """The calls, from after the trigger to their end."""
        literal = self._literal
        call = self._either(
            f"{literal(each.name + form.middle)} {self._arguments(each, form.dsml)}"
            for each in tools.functions
        )
        call += f" {literal(form.tail)}"
        more = f"({literal(form.separator + form.head)} {call})*" if tools.parallel else ""
        return self._define(f"{literal(form.after_trigger)} {call} {more} {literal(form.closing)}")

    def _arguments(self, function: Function, dsml: bool) -> str:
        schema, strict = function.parameters or {"properties": {}}, bool(function.strict)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise ValueError("properties must be an object, and required a list")
        properties = properties | {n: {} for n in map(str, required) if n not in properties}
        if dsml:
            definitions: Schema = {k: schema[k] for k in ("$defs", "definitions") if k in schema}
            return self._parameters(properties, set(map(str, required)), definitions, strict)
        if "properties" in schema:  # The model must not make up further arguments.
            schema = {"additionalProperties": False} | schema | {"properties": properties}
        return self._json(schema | {"type": "object"}, strict)

    def _parameters(
        self, properties: Schema, required: set[str], definitions: Schema, strict: bool
    ) -> str:
        """DSML parameters: the declared ones in their order, with a line break between them."""
        # Rules for the rest of the list: as its beginning, and after an earlier parameter.
        first = later = '""'
        for name, value in reversed(properties.items()):
            rest = self._value(value if isinstance(value, dict) else {}, definitions, strict)
            # The lexer is greedy, so a line break on its own would lose to the tail's.
            heads = self._literal(PARAMETER + name), self._literal("\n" + PARAMETER + name)
            optional = name not in required
            first = self._either([f"{heads[0]} {rest} {later}", *[first] * optional])
            later = self._either([f"{heads[1]} {rest} {later}", *[later] * optional])
        return first

    def _value(self, schema: Schema, definitions: Schema, strict: bool) -> str:
        if schema.get("type") == "string" and schema.keys() <= _PLAIN_STRING:
            return f"{self._literal(AS_TEXT)} {self._through(END_PARAMETER)}"
        names, ending = schema.get("enum"), self._literal(END_PARAMETER)
        if isinstance(names, list) and set(map(type, names)) == {str}:
            return f"{self._either(json.dumps(AS_TEXT + name) for name in names)} {ending}"
        return f"{self._literal(AS_JSON)} {self._json(definitions | schema, strict)} {ending}"


def _spelled(pieces: list[str | int]) -> str:
    return " ".join(f"<[{each}]>" if isinstance(each, int) else json.dumps(each) for each in pieces)
