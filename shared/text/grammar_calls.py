"""Spells tool calls as rules of a grammar, in every way that a model may rightly write them."""

import contextlib
import json
import re

from llguidance import regex_to_lark

from baton.shared.protocol.constraints import ToolUse
from baton.shared.protocol.messages import Function, Schema
from baton.shared.text.grammar_json import JsonWriter, Style, builtin_json
from baton.shared.text.grammar_rules import Rules, fault_in
from baton.shared.text.grammar_schema import (
    ANY_OBJECT,
    Constant,
    Node,
    Object,
    SchemaReader,
    String,
    UnenforceableError,
)
from baton.shared.text.tool_formats import (
    AS_JSON,
    AS_TEXT,
    END_PARAMETER,
    NAME_KEY,
    PARAMETER,
    ToolFormat,
    to_json,
)

# Until a call has its name, the parser follows the arguments of every function at once.
MAX_FUNCTIONS_NAMED_LAST = 64
_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_NO_ARGUMENTS: Schema = {"additionalProperties": False}

# llguidance knows these formats too, but only between quotes.
_DAY = "0[1-9]|1[0-9]|2[0-9]"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-({_DAY})|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = r"[a-zA-Z0-9!#$%&'*+\/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_BARE_FORMATS = {
    "date": f"/{_DATE}/",
    "time": f"/{_TIME}/",
    "date-time": f"/{_DATE}[tT]{_TIME}/",
    "hostname": rf"/{_LABEL}(\.{_LABEL})*/",
    "email": rf"/{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*/",
    "ipv4": rf"/{_OCTET}(\.{_OCTET}){{3}}/",
    "uuid": "/[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}/",
}


class CallWriter:
    """Methods return expressions, and add the rules that these need."""

    def __init__(self, rules: Rules, form: ToolFormat, depth: int) -> None:
        """Schemas that are not strict are checked down to `depth`."""
        self._rules = rules
        self._form = form
        self._depth = depth
        self._writers = {strict: JsonWriter(rules, Style(strict)) for strict in (False, True)}

    def calls(self, tools: ToolUse) -> str:
        """The calls, from after the trigger to their end."""
        form, rules, loose = self._form, self._rules, self._loose
        named_last = len(tools.functions) <= MAX_FUNCTIONS_NAMED_LAST
        call = rules.either(self._call(each, named_last) for each in tools.functions)
        call += f" {loose(form.tail)}"
        head, first = (text.removesuffix(NAME_KEY) for text in (form.head, form.after_trigger))
        more = f"({loose(form.separator + head)} {call})*" if tools.parallel else ""
        return rules.define(f"{loose(first)} {call} {more} {loose(form.closing)} SPACE?")

    def _loose(self, text: str) -> str:
        return " ".join(f"SPACE? {self._rules.literal(word)}" for word in self._form.words(text))

    def _call(self, function: Function, named_last: bool) -> str:
        """From the function's name to the end of its arguments, whichever comes first."""
        form, arguments = self._form, self._arguments(function)
        if not form.enveloped:
            line, _, rest = form.middle.partition("\n")
            named = self._rules.literal(function.name + line)
            return f"{named} {self._loose(rest)} SPACE? {arguments}"
        name_key, arguments_key = self._loose('"name":'), self._loose('"arguments":')
        name = f"{name_key} SPACE? {json.dumps(to_json(function.name))}"
        arguments = f"{arguments_key} SPACE? {arguments}"
        usual = f'{name} SPACE? "," {arguments}'
        return f'{usual} | {arguments} SPACE? "," {name}' if named_last else usual

    def _arguments(self, function: Function) -> str:
        root = _NO_ARGUMENTS if function.parameters is None else function.parameters
        schema = root | {"type": "object", "nullable": False}
        if function.strict:
            if not schema.keys() & _COMBINATORS and (not root or "properties" in root):
                # The model must not make up further arguments.
                required, declared = schema.get("required"), schema.get("properties", {})
                if isinstance(required, list) and isinstance(declared, dict):
                    schema["properties"] = {str(name): {} for name in required} | declared
                schema = _NO_ARGUMENTS | schema
            return self._strict(function.name, root, schema)
        for depth in (self._depth, min(self._depth, 2), min(self._depth, 1)):
            with contextlib.suppress(UnenforceableError):
                return self._object(SchemaReader(root, False, depth).node(schema), strict=False)
        return self._object(Node([ANY_OBJECT]), strict=False)

    def _strict(self, name: str, root: Schema, schema: Schema) -> str:
        try:
            return self._object(SchemaReader(root, strict=True).node(schema), strict=True)
        except UnenforceableError as error:
            # llguidance checks a few more keywords, at the price of a fixed order.
            if self._form.dsml or fault_in(rule := builtin_json(schema)):
                raise UnenforceableError(f"in the function {name}, {error}") from None
            return self._rules.define(rule)

    def _object(self, node: Node, strict: bool) -> str:
        writer = self._writers[strict]
        shapes = [shape for shape in node.shapes if isinstance(shape, Object)]
        if not shapes:
            raise UnenforceableError("no arguments match the schema")
        if not self._form.dsml:
            return writer.value(Node([*shapes]))
        return self._rules.either(self._parameters(shape, writer) for shape in shapes)

    def _parameters(self, shape: Object, writer: JsonWriter) -> str:
        """Arguments in DSML, where a string may also stand bare."""
        rules = self._rules

        def parameter(name: str | None, node: Node) -> str:
            keys = [
                json.dumps(f'{each}"') for each in (shape.properties if name is None else [name])
            ]
            key = " | ".join(keys)
            if name is None:
                key = '/[^"]*"/' + (f" & ~({key})" if keys else "")
            ending = f"SPACE? {rules.literal(END_PARAMETER)}"
            values = [f"{json.dumps(AS_JSON[1:])} SPACE? {writer.value(node)} {ending}"]
            if text := _bare_text(node, writer):
                values.append(f"{json.dumps(AS_TEXT[1:])} {rules.through(END_PARAMETER, text)}")
            return f"{rules.literal(PARAMETER)} {rules.terminal(key)} {rules.either(values)}"

        return writer.members(shape, parameter, "SPACE?")


def _bare_text(node: Node, writer: JsonWriter) -> str:
    """A terminal's expression for a node's strings without quotes or escapes, if it has any."""
    options = []
    for shape in node.shapes:
        if isinstance(shape, Constant) and isinstance(shape.value, str):
            options.append(json.dumps(shape.value))
        elif isinstance(shape, String):
            searches = [_search(pattern) for pattern in shape.patterns]
            if writer.style.strict:
                searches += [_BARE_FORMATS.get(name) for name in shape.formats]
                if None in searches:
                    continue  # Such a string can be checked only in its JSON form.
            checks = [each for each in searches if each and writer.enforceable(each, "a pattern")]
            if shape.shortest or shape.longest is not None:
                longest = "" if shape.longest is None else shape.longest
                checks.append(f"/(?s:.{{{shape.shortest},{longest}}})/")
            if not checks:
                return "TEXT"
            options.append(" & ".join(checks))
    return " | ".join(options)


def _search(pattern: str) -> str | None:
    """A regex for the texts that contain a match. None if anchors hold for a part of it only."""
    outline = re.sub(r"\\.|\[(\\.|[^]\\])*]", "x", pattern, flags=re.DOTALL)
    starts, ends = outline.startswith("^"), outline.endswith("$")
    outline = outline[starts : len(outline) - ends]
    depth = 0
    for character in outline:
        depth += (character == "(") - (character == ")")
        if character in "^$" or (character == "|" and depth == 0 and (starts or ends)):
            return None
    inner, anything = regex_to_lark(pattern[starts : len(pattern) - ends], "dw"), "(?s:.*)"
    return f"/{anything * (not starts)}({inner}){anything * (not ends)}/"
