"""Rewrites messages so that a chat template leaves nothing of them out, and refuses nothing."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from baton.shared.protocol.body import convert
from baton.shared.protocol.messages import Conversation, FunctionCall, Message, ToolCall, Tools
from baton.shared.text.call_syntax import ToolFormat, to_json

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
    text = _instructions(calls, [tool["function"] for tool in tools])
    first, *others = messages
    if not has_system_role:
        return [replace(first, content=f"{text}\n\n{first.text}"), *others]
    if first.role != "system":
        return [Message("system", text), *messages]
    return [Message("system", f"{first.text}\n\n{text}"), *others]


def _instructions(calls: ToolFormat, functions: Sequence[object]) -> str:
    """The system text that describes the tools when the chat template does not."""
    example = calls.write([FunctionCall("NAME", {"text": "VALUE", "number": 1})])
    listed = "\n".join(map(to_json, functions))
    return (
        f"## Tools\n\nYou can call these functions, each given with the JSON schema of its "
        f"arguments:\n<functions>\n{listed}\n</functions>\n\n"
        f"To call one, end your reply in this form, with its own name and arguments:\n{example}"
    )


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages at the beginning. A later one becomes the user's and keeps its
    place, so that what comes before it is still found in the prefix cache."""
    opening = list(itertools.takewhile(lambda each: each.role == "system", messages))
    rest = messages[len(opening) :]
    later = (replace(each, role="user") if each.role == "system" else each for each in rest)
    return [*_joined(opening), *later]


def with_questions_joined(messages: Sequence[Message]) -> list[Message]:
    """Joins the user's adjacent messages, for a template that wants the roles to take turns."""
    runs = itertools.groupby(messages, lambda each: each.role == "user")
    return [each for asks, run in runs for each in (_joined(list(run)) if asks else run)]


def _joined(run: list[Message]) -> list[Message]:
    return [Message(run[0].role, "\n\n".join(each.text for each in run))] if run[1:] else run


def with_ids(messages: Sequence[Message], new_id: Callable[[ToolCall, int], str]) -> list[Message]:
    """Gives each call the id that `new_id` makes of it and its number. A result gets the new id of
    the latest call that had its old one."""
    numbers, rewritten = itertools.count(), []
    renamed: dict[str | None, str | None] = {}
    for message in messages:
        if old := message.tool_calls:
            new = [replace(call, id=new_id(call, next(numbers))) for call in old]
            renamed |= {before.id: after.id for before, after in zip(old, new, strict=True)}
            message = replace(message, tool_calls=new)
        elif message.role == "tool" and message.tool_call_id in renamed:
            message = replace(message, tool_call_id=renamed[message.tool_call_id])
        rewritten.append(message)
    return rewritten


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Puts adjacent results in the order of their calls, for encodings that show no ids. They stay
    as they are unless each has the id of one of the latest calls."""
    ordered: list[Message] = []
    places: dict[str | None, int] = {}
    for are_results, group in itertools.groupby(messages, lambda each: each.role == "tool"):
        run = list(group)
        if are_results and all(each.tool_call_id in places for each in run):
            run.sort(key=lambda each: places[each.tool_call_id])
        for calls in (each.tool_calls for each in run if each.tool_calls):
            places = {call.id: at for at, call in enumerate(calls)}
        ordered += run
    return ordered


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
