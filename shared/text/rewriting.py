"""Writes into the messages' text what a chat template would leave out of the prompt."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from baton.shared.protocol.body import convert
from baton.shared.protocol.messages import Conversation, Message, Tools
from baton.shared.text.tool_formats import ToolFormat, instructions

ToolObject = dict[str, Any]


def tool_objects(conversation: Conversation) -> list[ToolObject]:
    """The tools as the client wrote them, checked. Only a missing `type` is filled in."""
    tools = msgspec.to_builtins(conversation.tools)
    convert(tools, Tools, "tools")
    return [tool if "type" in tool else {"type": "function"} | tool for tool in tools]


def with_instructions(
    messages: Sequence[Message],
    tools: Sequence[ToolObject],
    calls: ToolFormat,
    has_system_role: bool = True,
) -> list[Message]:
    """Describes the tools in the system message, or else before the first message's text."""
    text = instructions(calls, [tool["function"] for tool in tools])
    first, *others = messages
    if not has_system_role:
        return [replace(first, content=f"{text}\n\n{first.text}"), *others]
    if first.role != "system":
        return [Message("system", text), *messages]
    return [Message("system", f"{first.text}\n\n{text}"), *others]


def with_calls_as_text(message: Message, calls: ToolFormat) -> Message:
    """Writes a message's tool calls into its content."""
    if not message.tool_calls:
        return message
    text = message.text
    text += calls.gap if text or calls.dsml else ""
    text += calls.write([call.function for call in message.tool_calls])
    return replace(message, content=text, tool_calls=None)


def with_results_from_user(messages: Sequence[Message]) -> list[Message]:
    """Lets the user report the tools' results, in the tags that Qwen's templates use. Results join
    each other and the user's own messages next to them, since many templates want roles to
    alternate."""
    rewritten: list[Message] = []
    for _, group in itertools.groupby(messages, lambda each: each.role in ("user", "tool")):
        run = list(group)
        if any(message.role == "tool" for message in run):
            run = [Message("user", "\n".join(map(_as_reported, run)))]
        rewritten += run
    return rewritten


def _as_reported(message: Message) -> str:
    text = message.text
    return f"<tool_response>\n{text}\n</tool_response>" if message.role == "tool" else text
