"""Spells arguments in the formats that give each one a tag of its own, and write strings bare."""

import json

from baton.shared.text.grammar_json import JsonWriter
from baton.shared.text.grammar_patterns import bare_search
from baton.shared.text.grammar_rules import Rules
from baton.shared.text.grammar_schema import (
    ANYTHING,
    Constant,
    Node,
    Object,
    String,
    UnenforceableError,
    type_of,
)
from baton.shared.text.tool_formats import (
    AS_JSON,
    AS_TEXT,
    END_PARAMETER,
    PARAMETER,
    PYTHON_CONSTANTS,
    XML_END_PARAMETER,
    XML_PARAMETER,
)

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


def dsml_arguments(rules: Rules, writer: JsonWriter, shape: Object) -> str:
    def parameter(name: str | None, node: Node) -> str:
        ending = f"SPACE? {rules.literal(END_PARAMETER)}"
        values = [f"{json.dumps(AS_JSON[1:])} SPACE? {writer.value(node)} {ending}"]
        if text := _bare_text(node, writer):
            values.append(f"{json.dumps(AS_TEXT[1:])} {rules.through(END_PARAMETER, text)}")
        key = rules.terminal(_key(shape, name, '"'))
        return f"{rules.literal(PARAMETER)} {key} {rules.either(values)}"

    return writer.members(shape, parameter, "SPACE?")


def xml_arguments(rules: Rules, writer: JsonWriter, shape: Object) -> str:
    def parameter(name: str | None, node: Node) -> str:
        key = rules.terminal(_key(shape, name, ">"))
        return f"{rules.literal(XML_PARAMETER)} {key} {_xml_value(rules, writer, node)}"

    return writer.members(shape, parameter, "SPACE?")


def signature(shapes: list[Object]) -> dict[str, list[str]]:
    """The types that each argument may have. See `Signatures`."""
    names = dict.fromkeys(name for shape in shapes for name in ("", *shape.properties))
    return {
        name: sorted(
            {type_of(each) for s in shapes for each in s.properties.get(name, s.others).shapes}
        )
        for name in names
    }


def _key(shape: Object, name: str | None, end: str) -> str:
    """A terminal's expression for a name, or for any that is not declared, and what ends it."""
    if name is not None:
        return json.dumps(name + end)
    declared = " | ".join(json.dumps(each + end) for each in shape.properties)
    return f"/[^{end}]*{end}/" + (f" & ~({declared})" if declared else "")


def _xml_value(rules: Rules, writer: JsonWriter, node: Node) -> str:
    types = set(map(type_of, node.shapes))
    if "string" not in types:
        written = {json.dumps(each.value) for each in node.shapes if isinstance(each, Constant)}
        python = [json.dumps(word) for word, same in PYTHON_CONSTANTS.items() if same in written]
        value = rules.either([writer.value(node), *python])
        return f"SPACE? {value} SPACE? {rules.literal(XML_END_PARAMETER)}"
    if types <= {"string", "null"} and (text := _bare_text(node, writer)):
        if text != "TEXT":
            text += ' | "null" | "None"' * ("null" in types)
            text = rf'"\n" ({text}) "\n"'
        return rules.through(XML_END_PARAMETER, text)
    if writer.style.strict and node is not ANYTHING:
        what = "a string of this pattern or format, or a union of it with anything but null,"
        raise UnenforceableError(f"{what} is not supported in a strict schema for this model")
    return rules.through(XML_END_PARAMETER)


def _bare_text(node: Node, writer: JsonWriter) -> str:
    """A terminal's expression for a node's strings without quotes or escapes, if it has any."""
    options = []
    for shape in node.shapes:
        if isinstance(shape, Constant) and isinstance(shape.value, str):
            options.append(json.dumps(shape.value))
        elif isinstance(shape, String):
            searches = [bare_search(pattern) for pattern in writer.patterns(shape)]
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
