"""OpenAI's Responses API: its kinds of tools, as the functions that a chat template knows."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.shared.dialects import as_chat
from baton.shared.dialects.dialect import Json
from baton.shared.protocol.body import convert
from baton.shared.protocol.constraints import ToolUse
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_TOOLS
from baton.shared.protocol.messages import Schema

ToolList = Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)]


def function_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


class Callee(Struct, frozen=True):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class _Function(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class _InputFormat(Struct, frozen=True):
    syntax: Literal["lark", "regex"] | None = None  # None for any text
    definition: str = ""


class _Custom(Struct, frozen=True):
    """A tool that takes one text. The model gives that as the argument `input`."""

    name: str
    description: str | None = None
    format: _InputFormat | None = None

    def as_function(self) -> _Function:
        text, form = {"type": "string"}, self.format or _InputFormat()
        if form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif form.syntax == "lark":
            text["description"] = f"It must follow this Lark grammar:\n{form.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return _Function(self.name, self.description, schema | {"additionalProperties": False})


class _Namespace(Struct, frozen=True):
    name: str
    tools: ToolList
    description: str | None = None


class Toolbox:
    def __init__(self, tools: ToolList) -> None:
        self.functions: list[Json] = []  # chat's tools
        self.callees: dict[str, Callee] = {}  # by the names of those that are no plain functions
        self._hosted: list[object] = []
        self._add(tools, "tools", None)
        as_chat.note_hosted_tools(self._hosted)

    def _add(self, tools: ToolList, path: str, group: _Namespace | None) -> None:
        for at, tool in enumerate(tools):
            kind, place = tool.get("type", "function"), f"{path}[{at}]"
            if kind == "function":
                self._add_function(convert(tool, _Function, place), group, is_custom=False)
            elif kind == "custom":
                function = convert(tool, _Custom, place).as_function()
                self._add_function(function, group, is_custom=True)
            elif kind != "namespace":
                self._hosted.append(kind)
            elif group:
                raise ApiError(f"{place} is a namespace inside a namespace.", "tools")
            else:
                inner = convert(tool, _Namespace, place)
                self._add(inner.tools, f"{place}.tools", inner)

    def _add_function(self, function: _Function, group: _Namespace | None, is_custom: bool) -> None:
        """A namespace's description goes with its first tool."""
        if len(self.functions) == MAX_TOOLS:
            raise ApiError(f"tools may hold {MAX_TOOLS} tools, with all namespaces.", "tools")
        namespace, description = group.name if group else None, function.description
        if group and group.description and not self._has(group.name):
            description = f"{group.description}\n\n{description or ''}".strip()
        name = function_name(namespace, function.name)
        self.functions.append(as_chat.tool(name, description, function.parameters, function.strict))
        if namespace or is_custom:
            self.callees[name] = Callee(function.name, namespace, is_custom)

    def _has(self, namespace: str) -> bool:
        return any(each.namespace == namespace for each in reversed(self.callees.values()))


class _Allowed(Struct, frozen=True):
    name: str = ""  # A hosted tool has none.
    namespace: str | None = None


class Choice(_Allowed, frozen=True, kw_only=True):
    """A `tool_choice` that names one tool, or several."""

    type: Literal["function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Allowed] = []

    def as_chat(self) -> str | Json:
        if self.type == "allowed_tools":
            return self.mode
        return as_chat.named_tool(function_name(self.namespace, self.name))

    def limit(self, use: ToolUse | None) -> ToolUse | None:
        """The model sees all tools, so that the prompt stays cached, but calls only these."""
        if self.type != "allowed_tools" or use is None:
            return use
        names = {function_name(each.namespace, each.name) for each in self.tools}
        functions = tuple(each for each in use.functions if each.name in names)
        if not functions:
            raise ApiError("tool_choice allows none of the functions in tools.", "tool_choice")
        return replace(use, functions=functions)
