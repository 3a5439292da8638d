"""Conversations and tools, in the shape that chat templates expect, which is OpenAI's."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Schema = dict[str, Any]


class Function(Struct, frozen=True, omit_defaults=True):
    # The name is limited because no tool format has a way to escape one.
    name: Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True, tag_field="type", tag="function"):
    function: Function


class FunctionCall(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, frozen=True):
    function: FunctionCall
    id: str | None = None
    type: str | None = "function"


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str = ""


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the older name of `reasoning`
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[Message], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=512)]
# Tools as the client wrote them. A template shows their keys in that order.
ToolObjects = Annotated[list[Any], Meta(max_length=512)]


class Conversation(Struct, frozen=True, kw_only=True):
    """Everything that a chat template turns into one prompt."""

    messages: Messages
    tools: ToolObjects = []
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
