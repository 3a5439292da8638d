"""The terms in which a format of tool calls is described. One description yields the format's
grammar, its parser, and the text of earlier calls in a conversation."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.shared.protocol.body import embedded_object
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import FunctionCall, ToolCall

DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"

# In DeepSeek's DSML markup, each argument is PARAMETER name AS_TEXT text END_PARAMETER,
# or the same with AS_JSON.
PARAMETER, END_PARAMETER = f'<{DSML}parameter name="', f"</{DSML}parameter>"
AS_TEXT, AS_JSON = '" string="true">', '" string="false">'

# Gemma writes JSON's values with GEMMA_QUOTE around strings, no escapes, and bare keys.
GEMMA_QUOTE, GEMMA_PUNCTUATION = '<|"|>', "{}[],:"
GEMMA_KEY = r"[^\s\x1c-\x1f<{}\[\],:]+( +[^\s\x1c-\x1f<{}\[\],:]+)*"  # Others are quoted.
GEMMA_NULL = "None"  # Its first templates write this in place of null.

# White space in a call is bounded, so that a weak model cannot pad an answer for ever.
BLANKS = r"[ \t\r\n]{0,64}"

# A format whose `head` ends in this writes each call as one JSON object.
NAME_KEY = '"name": "'


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """Each argument is `key`, its name, `end_key`, `value`, the value and `end_value`. Only the
    function's schema tells whether the value is a bare string or JSON."""

    key: str
    end_key: str
    value: str = ""
    end_value: str
    padding: str = ""  # on both sides of the value, and no part of it
    spacing: str = ""  # before `value` and after `end_value`, where the model may vary it
    constants: Mapping[str, str] = field(default_factory=dict)  # other words for JSON's

    def write(self, name: str, value: object) -> str:
        key = self.key + name + self.end_key + (self.value and self.spacing + self.value)
        text = value if isinstance(value, str) else to_json(value)
        return key + self.padding + text + self.padding + self.end_value + self.spacing


@dataclass(frozen=True, kw_only=True)
class CallId:
    """An id that the model gives its call, as `before`, the id and `after`. It follows the
    function's name, or ends a call that is a JSON object. Replies have ids of their own."""

    before: str
    pattern: str  # a regex
    after: str = ""
    required: bool = False  # If so, it is the call's number.


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as `opening`, the calls with `separator` between them, and `closing`.
    Each call is `head`, the function's name, `middle`, the arguments and `tail`."""

    name: str  # that of vLLM's parser
    # Any of these ends the prose and starts the calls. `opening + head` begins with the first.
    triggers: tuple[str, ...]
    opening: str = ""
    head: str
    middle: str
    tail: str
    separator: str
    closing: str = ""
    gap: str = ""  # between prose and the calls
    syntax: Literal["json", "dsml", "gemma"] | ArgumentTags = "json"  # of the arguments
    untagged: bool = False  # whether an answer may also begin with a call that has no trigger
    call_id: CallId | None = None
    other_markers: str = ""  # those that the model may write, but that `write` does not
    # The id that the template needs for an earlier call, given its number in the conversation.
    template_id: Callable[[ToolCall, int], str] | None = None

    @property
    def dsml(self) -> bool:
        return self.syntax == "dsml"

    @property
    def after_trigger(self) -> str:
        """The text between the trigger and the first function's name."""
        return (self.opening + self.head).removeprefix(self.triggers[0])

    @property
    def enveloped(self) -> bool:
        """Whether the name and the arguments are members of a JSON object, in either order."""
        return self.head.endswith(NAME_KEY)

    @property
    def markers(self) -> str:
        """A text that holds every marker of the format."""
        calls = self.write([FunctionCall("", {"": ""})] * 2)
        before_id = self.call_id.before if self.call_id else ""
        return "".join(self.triggers) + calls + before_id + self.other_markers

    def words(self, text: str) -> list[str]:
        """Splits the format's own text wherever a model may vary the white space."""
        return re.findall(r"[][{},:]|[^][{},:\s]+" if self.enveloped else "[^\n]+", text)

    def write(self, calls: Sequence[FunctionCall]) -> str:
        written = (
            self.head + call.name + self._id(at) + self.middle + self._arguments(call) + self.tail
            for at, call in enumerate(calls)
        )
        return self.opening + self.separator.join(written) + self.closing

    def _id(self, number: int) -> str:
        return f"{self.call_id.before}{number}" if self.call_id and self.call_id.required else ""

    def _arguments(self, call: FunctionCall) -> str:
        arguments = arguments_of(call)
        if self.syntax == "json":
            return arguments if isinstance(arguments, str) else to_json(arguments)
        if isinstance(arguments, str):
            message = "In messages, a tool call's arguments must be a JSON object."
            raise ApiError(message, "messages")
        if isinstance(self.syntax, ArgumentTags):
            return "".join(map(self.syntax.write, arguments, arguments.values()))
        if self.syntax == "gemma":
            return _in_gemmas_notation(arguments)
        values = (
            AS_TEXT + v if isinstance(v, str) else AS_JSON + to_json(v) for v in arguments.values()
        )
        pairs = zip(arguments, values, strict=True)
        return "\n".join(PARAMETER + name + value + END_PARAMETER for name, value in pairs)


def _in_gemmas_notation(value: object) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(GEMMA_KEY, key) else _in_gemmas_notation(key) for key in value)
        members = zip(keys, map(_in_gemmas_notation, value.values()), strict=True)
        return "{" + ",".join(map(":".join, members)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_gemmas_notation, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


def untagged_opening(name: str) -> str:
    """A regex for the beginning of a call without a trigger, up to the end of `name`, a regex."""
    gap = BLANKS
    kind = f'"type"{gap}:{gap}"function"{gap},{gap}'
    return rf'{gap}\{{{gap}({kind})?"name"{gap}:{gap}"(?P<name>{name})"'


def arguments_of(call: FunctionCall) -> dict[str, Any] | str:
    """The arguments as an object, or as text if they are not one, as when they were cut short."""
    if isinstance(call.arguments, dict):
        return call.arguments
    parsed = embedded_object(text := call.arguments or "{}")
    return text if parsed is None else parsed


def arguments_as_text(call: FunctionCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else to_json(arguments_of(call))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
