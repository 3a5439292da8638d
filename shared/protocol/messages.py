"""Conversations and tools, in the shape that chat templates expect, which is OpenAI's."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from baton.shared.protocol.limits import MAX_TOOLS

Schema = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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
    """As in vLLM, a refusal or a thought in a message's content counts as text."""

    type: Literal["text", "input_text", "output_text", "refusal", "thinking"]
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    # Declared only to refuse it in place of `text`. That is optional, as clients omit an empty one.
    content: Any = None

    def __post_init__(self) -> None:
        if self.content and not (self.text or self.refusal or self.thinking):
            raise ValueError("A part has its text in `text`, not in `content`")


class Message(Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str | list[TextPart | str] | None = None
    refusal: str | None = None  # OpenAI returns it in place of the content.
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the older name of `reasoning`
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.refusal and not self.content:
            force_setattr(self, "content", self.refusal)

    @property
    def texts(self) -> list[str]:
        """The text of each part of the content."""
        parts = [self.content] if isinstance(self.content, str) else self.content or []
        return [
            part if isinstance(part, str) else part.text or part.refusal or part.thinking or ""
            for part in parts
        ]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


Messages = Annotated[list[Message], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
# Tools as the client wrote them. A template shows their keys in that order.
ToolObjects = Annotated[list[Any], Meta(max_length=MAX_TOOLS)]


class Conversation(Struct, frozen=True, kw_only=True):
    """Everything that a chat template turns into one prompt."""

    messages: Messages
    tools: ToolObjects = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # With it, `add_generation_prompt` does not matter.
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ReasoningEffort | None = None
    takes_nearest_effort: bool = False  # If not, one that the template lacks is an error.
