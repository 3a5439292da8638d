"""How each model family writes tool calls. One description of a format yields its grammar, its
parser, and the text of earlier calls in a conversation."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from baton.shared.protocol.body import embedded_object
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import FunctionCall

_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_DSML = f"{_BAR}DSML{_BAR}"

# In DeepSeek's DSML markup, each argument is PARAMETER name AS_TEXT text END_PARAMETER,
# or the same with AS_JSON.
PARAMETER, END_PARAMETER = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
AS_TEXT, AS_JSON = '" string="true">', '" string="false">'

# In Qwen3-Coder's XML, each argument is XML_PARAMETER name ">", the value on lines of its own, and
# XML_END_PARAMETER. Only the function's schema tells whether the value is a bare string or JSON.
XML_PARAMETER, XML_END_PARAMETER = "<parameter=", "</parameter>"
PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}  # Its template writes these.

# White space in a call is bounded, so that a weak model cannot pad an answer for ever.
BLANKS = r"[ \t\r\n]{0,64}"

# A format whose `head` ends in this writes each call as one JSON object.
NAME_KEY = '"name": "'


def deepseek_tag(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', _SPACE)}{_BAR}>"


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
    syntax: Literal["json", "dsml", "xml"] = "json"  # of the arguments
    untagged: bool = False  # whether an answer may also begin with a call that has no trigger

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
        return "".join(self.triggers) + self.write([FunctionCall("", {"": ""})] * 2)

    def words(self, text: str) -> list[str]:
        """Splits the format's own text wherever a model may vary the white space."""
        return re.findall(r"[][{},:]|[^][{},:\s]+" if self.enveloped else "[^\n]+", text)

    def write(self, calls: Sequence[FunctionCall]) -> str:
        written = (
            self.head + call.name + self.middle + self._arguments(call) + self.tail
            for call in calls
        )
        return self.opening + self.separator.join(written) + self.closing

    def _arguments(self, call: FunctionCall) -> str:
        arguments = arguments_of(call)
        if self.syntax == "json":
            return arguments if isinstance(arguments, str) else to_json(arguments)
        if isinstance(arguments, str):
            message = "In messages, a tool call's arguments must be a JSON object."
            raise ApiError(message, "messages")
        if self.syntax == "xml":
            return "".join(
                f"{XML_PARAMETER}{name}>\n{v if isinstance(v, str) else to_json(v)}\n"
                f"{XML_END_PARAMETER}\n"
                for name, v in arguments.items()
            )
        values = (
            AS_TEXT + v if isinstance(v, str) else AS_JSON + to_json(v) for v in arguments.values()
        )
        pairs = zip(arguments, values, strict=True)
        return "\n".join(PARAMETER + name + value + END_PARAMETER for name, value in pairs)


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


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_CALLS, _END_CALLS = deepseek_tag("tool calls begin"), deepseek_tag("tool calls end")
_CALL, _END_CALL = deepseek_tag("tool call begin"), deepseek_tag("tool call end")
_SEPARATOR = deepseek_tag("tool sep")

_FORMATS = (
    ToolFormat(
        name="granite",
        triggers=("<|tool_call|>", "<tool_call>"),  # The smaller models prefer the second.
        opening="<|tool_call|>[",
        head='{"name": "',
        middle='", "arguments": ',
        tail="}",
        separator=", ",
        closing="]",
    ),
    ToolFormat(
        name="hermes",
        triggers=("<tool_call>",),
        head='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        tail="}\n</tool_call>",
        separator="\n",
        gap="\n",
    ),
    ToolFormat(
        name="deepseek_v3",
        triggers=(_CALLS,),
        opening=_CALLS,
        head=f"{_CALL}function{_SEPARATOR}",
        middle="\n```json\n",
        tail=f"\n```{_END_CALL}",
        separator="\n",
        closing=_END_CALLS,
    ),
    ToolFormat(
        name="deepseek_v31",
        triggers=(_CALLS,),
        opening=_CALLS,
        head=_CALL,
        middle=_SEPARATOR,
        tail=_END_CALL,
        separator="",
        closing=_END_CALLS,
    ),
    ToolFormat(
        name="deepseek_v32",
        triggers=(f"<{_DSML}function_calls>",),
        opening=f"<{_DSML}function_calls>\n",
        head=f'<{_DSML}invoke name="',
        middle='">\n',
        tail=f"\n</{_DSML}invoke>",
        separator="\n",
        closing=f"\n</{_DSML}function_calls>",
        gap="\n\n",
        syntax="dsml",
    ),
    ToolFormat(
        name="qwen3_coder",
        triggers=("<tool_call>",),
        head="<tool_call>\n<function=",
        middle=">\n",
        tail="</function>\n</tool_call>",
        separator="\n",
        gap="\n\n",
        syntax="xml",
    ),
    ToolFormat(
        name="llama3_json",
        triggers=("<|python_tag|>",),
        opening="<|python_tag|>",
        head='{"name": "',
        middle='", "parameters": ',
        tail="}",
        separator="; ",
        untagged=True,
    ),
)
TOOL_FORMATS = {each.name: each for each in _FORMATS}


def format_in(template: str) -> ToolFormat:
    """The format that a chat template uses. A model without one is taught Qwen's (hermes)."""
    if _CALLS in template:
        return TOOL_FORMATS["deepseek_v3" if "```json" in template else "deepseek_v31"]
    if all(marker in template for marker in ("<tool_call>", "<function=", XML_PARAMETER)):
        return TOOL_FORMATS["qwen3_coder"]
    if '"parameters": dictionary' in template and "<|start_header_id|>" in template:
        return TOOL_FORMATS["llama3_json"]
    return TOOL_FORMATS["granite" if TOOL_FORMATS["granite"].triggers[0] in template else "hermes"]


def instructions(calls: ToolFormat, functions: Sequence[object]) -> str:
    """The system text that describes the tools when the chat template does not."""
    example = calls.write([FunctionCall("NAME", {"text": "VALUE", "number": 1})])
    listed = "\n".join(map(to_json, functions))
    return (
        f"## Tools\n\nYou can call these functions, each given with the JSON schema of its "
        f"arguments:\n<functions>\n{listed}\n</functions>\n\n"
        f"To call one, end your reply in this form, with its own name and arguments:\n{example}"
    )
