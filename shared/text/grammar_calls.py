"""Spells tool calls as rules of a grammar, in every way that a model may rightly write them."""

import contextlib
import dataclasses
import json
import re

from llguidance import regex_to_lark

from baton.shared.protocol.constraints import ToolUse
from baton.shared.protocol.messages import Function, Schema
from baton.shared.protocol.task import Signatures
from baton.shared.text import grammar_markup
from baton.shared.text.call_syntax import (
    NAME_KEY,
    ArgumentTags,
    ToolFormat,
    to_json,
    untagged_opening,
)
from baton.shared.text.grammar_gemma import GemmaWriter
from baton.shared.text.grammar_json import JsonWriter, Style, builtin_json
from baton.shared.text.grammar_rules import Rules, fault_in, spelled
from baton.shared.text.grammar_schema import (
    ANY_OBJECT,
    NOTHING,
    Node,
    Object,
    SchemaReader,
    UnenforceableError,
)

# Until a call has its name, the parser follows the arguments of every function at once.
MAX_FUNCTIONS_NAMED_LAST = 64
_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_NO_ARGUMENTS: Schema = {"additionalProperties": False}


class CallWriter:
    """Writes the rules for tool calls. A method returns an expression, and adds its rules."""

    def __init__(self, rules: Rules, form: ToolFormat, tools: ToolUse, depth: int) -> None:
        """Schemas that are not strict are checked down to `depth`."""
        self._rules = rules
        self.form = form
        self.tools = tools
        self._depth = depth
        writer = GemmaWriter if form.syntax == "gemma" else JsonWriter
        self._writers = {strict: writer(rules, Style(strict)) for strict in (False, True)}
        self.signatures: Signatures = {each.name: {} for each in tools.functions}
        self._before_name: dict[str, str] = {}  # arguments that differ when they come first
        self.arguments_of = {each.name: self._arguments(each) for each in tools.functions}

    def calls(self) -> str:
        """The calls, from after the trigger to their end."""
        first = self._loose(self.form.after_trigger.removesuffix(NAME_KEY))
        return self._rules.define(f"{first} {self._any_call()} {self._after_first()}")

    def untagged_calls(self) -> str:
        """The calls of an answer that begins with one, without a trigger. Until the name is whole,
        the text may as well be content."""
        options = []
        for name in self.arguments_of:
            opening = f"/{regex_to_lark(untagged_opening(re.escape(name)))}/"
            opening = self._rules.define(opening, options="[lazy]")
            options.append(f'{opening} SPACE? "," {self._arguments_member(name)}')
        return self._rules.define(f"{self._rules.either(options)} {self._after_first()}")

    def _any_call(self) -> str:
        call = self._rules.either(map(self._call, self.arguments_of))
        if self.form.enveloped and (own := self.form.call_id):
            ending = self._rules.terminal(f"/{own.pattern}/ {json.dumps(own.after)}")
            call += f" ({self._loose(own.before)} {ending})?"
        kind = self._loose('"type": "function",')
        return f"({kind})? {call}" if self.form.untagged else call

    def _after_first(self) -> str:
        form, loose = self.form, self._loose
        between = loose(form.separator + form.head.removesuffix(NAME_KEY))
        more = f"({between} {self._any_call()} {loose(form.tail)})*" * self.tools.parallel
        return f"{loose(form.tail)} {more} {loose(form.closing)} SPACE?"

    def _loose(self, text: str) -> str:
        return " ".join(f"SPACE? {self._rules.literal(word)}" for word in self.form.words(text))

    def _call(self, name: str) -> str:
        """From the function's name to the end of its arguments, whichever comes first."""
        if not self.form.enveloped:
            line, _, rest = self.form.middle.partition("\n")
            named = self._named(name, line)
            return f"{named} {self._loose(rest)} SPACE? {self.arguments_of[name]}"
        key, arguments = self._loose('"name":'), self._arguments_member(name)
        named = f"{key} SPACE? {json.dumps(to_json(name))}"
        usual = f'{named} SPACE? "," {arguments}'
        if len(self.arguments_of) > MAX_FUNCTIONS_NAMED_LAST:
            return usual
        arguments = self._arguments_member(name, self._before_name.get(name))
        return f'{usual} | {arguments} SPACE? "," {named}'

    def _named(self, name: str, ending: str) -> str:
        """The function's name, the model's id for the call if the format has one, and `ending`."""
        rules, own = self._rules, self.form.call_id
        if not own:
            return rules.literal(name + ending)
        pieces = rules.pieces(name + own.before)
        # One terminal holds the text and the id, since another function's name may go on like it.
        text = pieces.pop() if isinstance(pieces[-1], str) else ""
        with_id = rules.terminal(f"{json.dumps(text)} /{own.pattern}/")
        options = [f"{spelled(pieces)} {with_id} SPACE? {rules.literal(ending)}"]
        return rules.either(options + ([] if own.required else [rules.literal(name + ending)]))

    def _arguments_member(self, name: str, arguments: str | None = None) -> str:
        key = self._loose(self.form.middle.removeprefix('",'))
        return f"{key} SPACE? {arguments or self.arguments_of[name]}"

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
            return self._strict(function, root, schema)
        for depth in (self._depth, min(self._depth, 2), min(self._depth, 1)):
            with contextlib.suppress(UnenforceableError):
                return self._object(function, SchemaReader(root, False, depth).node(schema))
        return self._object(function, Node([ANY_OBJECT]))

    def _strict(self, function: Function, root: Schema, schema: Schema) -> str:
        try:
            return self._object(function, SchemaReader(root, strict=True).node(schema))
        except UnenforceableError as error:
            # llguidance checks a few more keywords, at the price of a fixed order.
            if self.form.syntax != "json" or fault_in(rule := builtin_json(schema)):
                raise UnenforceableError(f"in the function {function.name}, {error}") from None
            return self._rules.define(rule)

    def _object(self, function: Function, node: Node) -> str:
        writer, syntax = self._writers[bool(function.strict)], self.form.syntax
        shapes = [shape for shape in node.shapes if isinstance(shape, Object)]
        if not shapes:
            raise UnenforceableError("no arguments match the schema")
        if syntax in ("json", "gemma"):
            if self.form.enveloped and 1 < len(self.tools.functions) <= MAX_FUNCTIONS_NAMED_LAST:
                self._before_name[function.name] = writer.value(_declared_only(function, shapes))
            return writer.value(Node([*shapes]))
        rules = self._rules
        if isinstance(syntax, ArgumentTags):
            self.signatures[function.name] = grammar_markup.signature(shapes)
            return rules.either(
                grammar_markup.tagged_arguments(rules, writer, shape, syntax) for shape in shapes
            )
        return rules.either(grammar_markup.dsml_arguments(rules, writer, each) for each in shapes)


def _declared_only(function: Function, shapes: list[Object]) -> Node:
    """The arguments without those that the schema allows only by its silence.

    This is for arguments that come before the name. Otherwise a faulty argument for one function
    would pass as an undeclared one of another, and the model would be forced to name that other.
    """
    root = function.parameters or {}
    if "additionalProperties" in root or not root.keys() & {"properties", *_COMBINATORS}:
        return Node([*shapes])
    return Node([dataclasses.replace(shape, others=NOTHING) for shape in shapes])
