"""OpenAI's Responses API: its requests. Baton stores no response, so each holds all its history."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.shared.dialects import as_chat, openai_request
from baton.shared.dialects.dialect import Dialect, Json
from baton.shared.dialects.responses_reply import Options, ResponsesReply, ResponsesStream
from baton.shared.dialects.responses_tools import Choice, Toolbox, ToolList, function_name
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.constraints import ANY_OBJECT, Constraint
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_MESSAGES, Count
from baton.shared.protocol.messages import (
    FunctionCall,
    Message,
    ReasoningEffort,
    Schema,
    TextPart,
    ToolCall,
)
from baton.shared.protocol.request import GenerationRequest

_STORED = "previous_response_id", "conversation", "prompt"
_UNSUPPORTED: openai_request.Unsupported = {"background": (False,), "moderation": ()}
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these fields of its request. Here is what it has for one that is absent.
_REPEATED: Body = {
    **dict.fromkeys(("instructions", "max_output_tokens", "prompt_cache_key", "reasoning", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


class _Message(Struct, frozen=True, tag_field="type", tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | str]

    @property
    def texts(self) -> list[str]:
        return Message(self.role, self.content).texts


class _Thought(Struct, frozen=True):
    text: str


class _Reasoning(Struct, frozen=True, tag_field="type", tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


class _Call(Struct, frozen=True, tag_field="type", tag="function_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def as_chat(self) -> ToolCall:
        name = function_name(self.namespace, self.name)
        return ToolCall(FunctionCall(name, self._arguments()), self.call_id)

    def _arguments(self) -> str | Json:
        return self.arguments


class _CustomCall(_Call, frozen=True, tag="custom_tool_call", kw_only=True):
    input: str

    def _arguments(self) -> str | Json:
        return {"input": self.input}


class _Output(Struct, frozen=True, tag_field="type", tag="function_call_output"):
    output: str | list[TextPart | str]
    call_id: str | None = None


class _CustomOutput(_Output, frozen=True, tag="custom_tool_call_output"):
    pass


class _MoreTools(Struct, frozen=True, tag_field="type", tag="additional_tools"):
    tools: ToolList


_Item = _Message | _Reasoning | _Call | _CustomCall | _Output | _CustomOutput | _MoreTools


class _Format(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None
    strict: bool | None = None


class _TextConfig(Struct, frozen=True):
    format: _Format | None = None

    def constraint(self) -> Constraint | None:
        if self.format is None or self.format.type == "text":
            return None
        schema = ANY_OBJECT if self.format.type == "json_object" else self.format.schema
        if schema is None:
            raise ApiError("text needs format.schema.", "text")
        return Constraint("text", schema, strict=bool(self.format.strict))


class _ReasoningConfig(Struct, frozen=True):
    effort: ReasoningEffort | None = None


class ResponsesBody(Struct, frozen=True):
    """The fields that chat lacks, or has in another form."""

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: ToolList = []
    tool_choice: Literal["none", "auto", "required"] | Choice = "auto"
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    include: list[str] = []

    def items(self) -> list[_Item]:
        if isinstance(self.input, str):
            return [_Message("user", self.input)]
        return convert([{"type": "message"} | item for item in self.input], list[_Item], "input")


def _is_from_model(item: _Item) -> bool:
    is_text = isinstance(item, _Message) and item.role == "assistant"
    return is_text or isinstance(item, _Reasoning | _Call)


def _messages(items: Sequence[_Item]) -> Iterator[Message]:
    for is_answer, run in itertools.groupby(items, _is_from_model):
        if is_answer:
            yield _answer(list(run))
            continue
        for item in run:
            if isinstance(item, _Message):
                yield as_chat.message(item.role, item.texts)
            elif isinstance(item, _Output):
                yield as_chat.message("tool", Message("tool", item.output).texts, item.call_id)


def _answer(items: Sequence[_Item]) -> Message:
    thoughts = (each.content or each.summary for each in items if isinstance(each, _Reasoning))
    return as_chat.answer(
        [thought.text for parts in thoughts for thought in parts or ()],
        [text for each in items if isinstance(each, _Message) for text in each.texts],
        [each.as_chat() for each in items if isinstance(each, _Call)],
    )


def _check(body: Body) -> None:
    for name in filter(body.get, _STORED):
        remedy = "Baton stores nothing, so send the whole conversation in input."
        raise ApiError(f"{name} is not supported. {remedy}", name)
    openai_request.refuse(body, _UNSUPPORTED)


def parse(body: Body) -> GenerationRequest:
    _check(body)
    asked = convert(body, ResponsesBody)
    if _LOGPROBS in asked.include:
        raise ApiError(f"include may not hold {_LOGPROBS}. Use /v1/chat/completions.", "include")
    items, choice = asked.items(), asked.tool_choice
    more = [tool for item in items if isinstance(item, _MoreTools) for tool in item.tools]
    toolbox = Toolbox([*asked.tools, *more])
    system = [Message("system", asked.instructions)] if asked.instructions else []
    translated = {
        "messages": [*system, *_messages(items)],
        "max_completion_tokens": asked.max_output_tokens,
        "tools": toolbox.functions,
        "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
        "reasoning_effort": asked.reasoning.effort,
    }
    request = as_chat.parse(body, asked, translated, asked.text.constraint())
    given = {name: body.get(name, absent) for name, absent in _REPEATED.items()}
    repeated = {name: msgspec.json.encode(value).decode() for name, value in given.items()}
    return replace(
        request,
        inputs=replace(request.inputs, field="input"),
        tool_use=request.tool_use if isinstance(choice, str) else choice.limit(request.tool_use),
        reply_options=msgspec.to_builtins(Options(repeated, toolbox.callees)),
    )


DIALECT = Dialect("/v1/responses", "input", parse, ResponsesReply, ResponsesStream())
