"""Anthropic's Messages API: its requests."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from baton.shared.dialects import as_chat, openai_request
from baton.shared.dialects.dialect import Dialect, Json
from baton.shared.dialects.messages_reply import MessagesReply, MessagesStream
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.constraints import Constraint
from baton.shared.protocol.errors import MESSAGES_ROUTE, ApiError
from baton.shared.protocol.limits import MAX_MESSAGES, MAX_TOOLS, Count, NonNegative
from baton.shared.protocol.messages import (
    FunctionCall,
    Message,
    ReasoningEffort,
    Schema,
    ToolCall,
)
from baton.shared.protocol.request import GenerationRequest

# Some agents begin their system prompt with such a block. It differs in every request, so with it
# no prefix would ever be found in the cache.
_BILLING_HEADER = "x-anthropic-billing-header"
# These need a server that keeps state.
_UNSUPPORTED: openai_request.Unsupported = {
    **dict.fromkeys(("compaction", "container", "thread"), ()),
    "resumption": ({"type": "disabled"},),
}


class _Text(Struct, frozen=True, tag_field="type", tag="text"):
    text: str


class _ToolReference(Struct, frozen=True, tag_field="type", tag="tool_reference"):
    """What a client's search for tools has found. The model is shown all tools from the start."""

    text: str = field(name="tool_name")


class _Thinking(Struct, frozen=True, tag_field="type", tag="thinking"):
    thinking: str


class _Redacted(Struct, frozen=True, tag_field="type", tag="redacted_thinking"):
    """Only Anthropic's own models can read it."""


class _ToolUse(Struct, frozen=True, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, frozen=True, tag_field="type", tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _ToolReference] | None = None


class _System(Struct, frozen=True, tag_field="role", tag="system"):
    content: str | list[_Text]

    def messages(self) -> Iterator[Message]:
        texts = [text for text in _texts(self.content) if not text.startswith(_BILLING_HEADER)]
        if any(texts):
            yield as_chat.message("system", texts)


class _User(Struct, frozen=True, tag_field="role", tag="user"):
    content: str | list[_Text | _ToolResult]

    def messages(self) -> Iterator[Message]:
        blocks = [_Text(self.content)] if isinstance(self.content, str) else self.content
        for kind, run in itertools.groupby(blocks, type):
            texts = []
            for block in run:
                if isinstance(block, _ToolResult):
                    yield as_chat.message("tool", _texts(block.content or ""), block.tool_use_id)
                else:
                    texts.append(block.text)
            if kind is _Text:
                yield as_chat.message("user", texts)


class _Assistant(Struct, frozen=True, tag_field="role", tag="assistant"):
    content: str | list[_Text | _Thinking | _Redacted | _ToolUse]

    def messages(self) -> Iterator[Message]:
        blocks = [_Text(self.content)] if isinstance(self.content, str) else self.content
        uses = (each for each in blocks if isinstance(each, _ToolUse))
        yield as_chat.answer(
            [each.thinking for each in blocks if isinstance(each, _Thinking)],
            [each.text for each in blocks if isinstance(each, _Text)],
            [ToolCall(FunctionCall(each.name, each.input), each.id) for each in uses],
        )


def _texts(content: str | Sequence[_Text | _ToolReference]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


class _Tool(Struct, frozen=True):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        """Anthropic defines the tools of other types, and their schemas are not in the request."""
        return self.type not in (None, "custom")


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return as_chat.named_tool(self.name)
        return "required" if self.type == "any" else self.type


class _ThinkingConfig(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: NonNegative | None = None


class _Format(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: Schema


class _OutputConfig(Struct, frozen=True):
    effort: ReasoningEffort | None = None
    format: _Format | None = None


class MessagesBody(Struct, frozen=True):
    """The fields that chat lacks, or has in another form."""

    messages: Annotated[
        list[_System | _User | _Assistant], Meta(min_length=1, max_length=MAX_MESSAGES)
    ]
    max_tokens: Count | None = None
    system: str | list[_Text] = ""
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice = _ToolChoice("auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of `output_config.format`
    mcp_servers: list[Any] = []  # Anthropic's servers would call their tools.

    def constraint(self) -> Constraint | None:
        if self.output_config.format and self.output_format:
            raise ApiError("output_config has a format too. Keep one.", "output_format")
        if self.output_format:
            return Constraint("output_format", self.output_format.schema)
        given = self.output_config.format
        return Constraint("output_config", given.schema) if given else None

    def reasoning(self) -> Body:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking and thinking.type in ("disabled", "between_tools"):
            return {"reasoning_effort": "none"}
        if thinking:  # Anthropic's default effort is high.
            budget = thinking.budget_tokens
            return {"reasoning_effort": effort or "high", "thinking_token_budget": budget}
        return {"reasoning_effort": effort}


def parse(body: Body) -> GenerationRequest:
    openai_request.refuse(body, _UNSUPPORTED)
    asked = convert(body, MessagesBody)
    hosted = [tool.type for tool in asked.tools if tool.is_hosted]
    as_chat.note_hosted_tools(hosted + ["mcp_servers"] * bool(asked.mcp_servers))
    turns = _System(asked.system), *asked.messages
    translated = asked.reasoning() | {
        "messages": [message for turn in turns for message in turn.messages()],
        "max_tokens": asked.max_tokens,
        "tools": [
            as_chat.tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in asked.tools
            if not tool.is_hosted
        ],
        "tool_choice": asked.tool_choice.as_chat(),
        "parallel_tool_calls": False if asked.tool_choice.disable_parallel_tool_use else None,
    }
    if isinstance(asked.messages[-1], _Assistant):  # The client has begun the answer.
        translated["continue_final_message"] = True
    request = as_chat.parse(body, asked, translated, asked.constraint())
    return replace(request, reply_options={"max_tokens": min(asked.max_tokens or 0, 1 << 62)})


DIALECT = Dialect(MESSAGES_ROUTE, "messages", parse, MessagesReply, MessagesStream())
