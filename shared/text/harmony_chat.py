"""Renders a conversation in Harmony. The chat template writes what stands around the turns: the
system message, the instructions, the tools, and the cue for the answer.

Baton writes the turns, because gpt-oss's template drops all of a message's calls but the first and
any later system message, refuses text beside reasoning, and quotes the tools' results.
"""

import datetime
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation, Message, ToolCall
from baton.shared.text.call_syntax import arguments_as_text, to_json
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.effort import with_effort
from baton.shared.text.harmony import ANALYSIS, ASSISTANT, COMMENTARY, END, FINAL, MESSAGE, START
from baton.shared.text.rewriting import ToolObject, tool_objects, with_results_in_order
from baton.shared.text.tool_formats import TOOL_FORMATS

_CALLS = TOOL_FORMATS["openai"]
_EFFORTS = "low", "medium", "high"  # The template would print any other too.
_INSTRUCTING = "system", "developer"
_DATE = re.compile(r"(?<=Current date: )\d{4}-\d\d-\d\d")
_STAND_IN = Message("user", "?")  # marks the place of the turns in the template's text


class HarmonyChat:
    has_foreign_calls = False

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.tool_format = template.tool_format
        self.sources = template.sources
        self._tells_date = "strftime_now" in template.sources[0]

    def render(self, conversation: Conversation) -> str:
        messages = conversation.messages
        instructions = messages[:1] if messages[0].role in _INSTRUCTING else []
        variables = with_effort(conversation, _EFFORTS)
        around = replace(
            conversation,
            messages=[*instructions, _STAND_IN],
            tools=list(map(_printable, tool_objects(conversation))),
            reasoning_effort=None,
            chat_template_kwargs=variables,
        )
        before, place, after = self._template.render(around).rpartition(*_turns([_STAND_IN]))
        if not place:
            raise ApiError("The chat template does not write a user's turn in Harmony.", "messages")
        if self._tells_date:
            before = _DATE.sub(_today(variables).isoformat(), before, count=1)
        return before + "".join(_turns(messages[len(instructions) :])) + after


def _today(variables: dict[str, Any]) -> datetime.date:
    """The date for the prompt. The template's own is local, and workers' time zones may differ."""
    if (given := variables.get("current_date")) is None:
        return datetime.datetime.now(datetime.UTC).date()
    try:
        return datetime.date.fromisoformat(given)
    except (TypeError, ValueError):
        field = "chat_template_kwargs"
        raise ApiError(f"{field}.current_date must be a date such as 2025-08-05.", field) from None


def _printable(tool: ToolObject) -> ToolObject:
    """The template fails on a function without a description, and on a default that is not a
    string beside `enum` or `oneOf`."""

    def parameter(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": to_json(schema["default"])}
        return schema

    function = tool["function"] | {"description": tool["function"].get("description") or ""}
    if isinstance(declared := (function.get("parameters") or {}).get("properties"), dict):
        properties = {name: parameter(schema) for name, schema in declared.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _turns(messages: Sequence[Message]) -> Iterator[str]:
    """Reasoning is left out once an answer in the final channel has followed it."""
    answers = (
        at
        for at, each in enumerate(messages)
        if each.role == "assistant" and each.text and not each.tool_calls
    )
    last_answer = max(answers, default=-1)
    names: dict[str | None, str] = {}  # of the functions, by the calls' ids
    waiting: Iterator[ToolCall] = iter(())  # the calls that have had no result yet
    for at, message in enumerate(with_results_in_order(messages)):
        if message.role == "assistant":
            calls = message.tool_calls or []
            names |= {call.id: call.function.name for call in calls if call.id}
            waiting = iter(calls)
            yield from _assistant(message, with_reasoning=at > last_answer)
        elif message.role == "tool":
            due = next(waiting, None)
            name = names.get(message.tool_call_id) or message.name or (due and due.function.name)
            if not name:
                raise ApiError("In messages, a tool's result has no call before it.", "messages")
            yield f"{START}functions.{name} to=assistant{COMMENTARY}{MESSAGE}{message.text}{END}"
        elif message.role in _INSTRUCTING:
            yield f"{START}developer{MESSAGE}# Instructions\n\n{message.text}{END}"
        else:
            yield f"{START}user{MESSAGE}{message.text}{END}"


def _assistant(message: Message, with_reasoning: bool) -> Iterator[str]:
    if with_reasoning and (reasoning := message.reasoning or message.reasoning_content):
        yield f"{ASSISTANT}{ANALYSIS}{MESSAGE}{reasoning}{END}"
    if message.text:
        channel = COMMENTARY if message.tool_calls else FINAL
        yield f"{ASSISTANT}{channel}{MESSAGE}{message.text}{END}"
    for call in message.tool_calls or ():
        name, arguments = call.function.name, arguments_as_text(call.function) or "{}"
        yield ASSISTANT + _CALLS.head + name + _CALLS.middle + arguments + _CALLS.tail
