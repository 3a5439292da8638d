"""Spells arguments in the formats that give each one a tag of its own, and write strings bare."""

import json

from baton.shared.text.call_syntax import AS_JSON, AS_TEXT, END_PARAMETER, PARAMETER, ArgumentTags
from baton.shared.text.grammar_json import JsonWriter
from baton.shared.text.grammar_patterns import bare_search
from baton.shared.text.grammar_rules import Rules, spelled
from baton.shared.text.grammar_schema import (
    ANYTHING,
    Constant,
    Node,
    Object,
    String,
    UnenforceableError,
    type_of,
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
        if text := bare_text(node, writer):
            values.append(f"{json.dumps(AS_TEXT[1:])} {rules.through(END_PARAMETER, text)}")
        key = _key(rules, shape, name, '"')
        return f"{rules.literal(PARAMETER)} {key} {rules.either(values)}"

    return writer.members(shape, parameter, "SPACE?")


def tagged_arguments(rules: Rules, writer: JsonWriter, shape: Object, tags: ArgumentTags) -> str:
    def parameter(name: str | None, node: Node) -> str:
        key = f"{rules.literal(tags.key)} {_key(rules, shape, name, tags.end_key)}"
        opening = f"SPACE? {rules.literal(tags.value)}" if tags.value else ""
        return f"{key} {opening} {_tagged_value(rules, writer, node, tags)}"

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


def _key(rules: Rules, shape: Object, name: str | None, end: str) -> str:
    """A name, or any that is not declared, and the marker that ends it."""
    pieces = rules.pieces(end)
    # As far as the marker is text, it belongs to the name's terminal.
    text = str(pieces.pop(0)) if isinstance(pieces[0], str) else ""
    if name is not None:
        key = json.dumps(name + text)
    else:
        key = f"/[^{end[0]}]*/ {json.dumps(text)}"
        if declared := " | ".join(json.dumps(each + text) for each in shape.properties):
            key = f"({key}) & ~({declared})"
    return f"{rules.terminal(key)} {spelled(pieces)}"


def _tagged_value(rules: Rules, writer: JsonWriter, node: Node, tags: ArgumentTags) -> str:
    types = set(map(type_of, node.shapes))
    if "string" not in types:
        written = {json.dumps(each.value) for each in node.shapes if isinstance(each, Constant)}
        others = [json.dumps(word) for word, same in tags.constants.items() if same in written]
        value = rules.either([writer.value(node), *others])
        return f"SPACE? {value} SPACE? {rules.literal(tags.end_value)}"
    if types <= {"string", "null"} and (text := bare_text(node, writer)):
        if text != "TEXT":
            nulls = ["null", *(word for word, same in tags.constants.items() if same == "null")]
            text = " | ".join([text, *map(json.dumps, nulls if "null" in types else ())])
            padding = json.dumps(tags.padding)
            text = f"{padding} ({text}) {padding}"
        return rules.through(tags.end_value, text)
    if writer.style.strict and node is not ANYTHING:
        what = "a string of this pattern or format, or a union of it with anything but null,"
        raise UnenforceableError(f"{what} is not supported in a strict schema for this model")
    return rules.through(tags.end_value)


def bare_text(node: Node, writer: JsonWriter) -> str:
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
