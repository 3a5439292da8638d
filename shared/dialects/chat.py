"""OpenAI's chat completions API."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from baton.shared.dialects import openai_request
from baton.shared.dialects.dialect import Dialect, Json, TokenBytes, ended_by_model
from baton.shared.dialects.openai_reply import OpenAIReply, OpenAIStream
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.constraints import ToolUse
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import NewToken, Part
from baton.shared.protocol.limits import TopCount
from baton.shared.protocol.messages import (
    Conversation,
    Messages,
    ReasoningEffort,
    ToolObjects,
    Tools,
)
from baton.shared.protocol.request import GenerationRequest, PromptInputs
from baton.shared.protocol.task import Task


class FunctionName(Struct, frozen=True):
    name: str


class NamedTool(Struct, frozen=True):
    function: FunctionName
    type: Literal["function"] = "function"


class ChatBody(openai_request.OpenAIBody, frozen=True, kw_only=True):
    messages: Messages
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: ToolObjects = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: ReasoningEffort | None = None
    echo: Literal[False] = False

    @property
    def offered_tools(self) -> ToolObjects:
        return [] if self.tool_choice == "none" else self.tools

    def inputs(self) -> PromptInputs:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message contradicts add_generation_prompt. Keep one."
            raise ApiError(message, "continue_final_message")
        conversation = Conversation(
            messages=self.messages,
            tools=self.offered_tools,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
        )
        return PromptInputs(
            prompts=[conversation],
            field="messages",
            add_special_tokens=self.add_special_tokens,
            truncation=self.truncation(),
        )

    def tool_use(self) -> ToolUse | None:
        choice, tools = self.tool_choice, convert(self.tools, Tools, "tools")
        functions = [] if choice == "none" else [tool.function for tool in tools]
        if len({function.name for function in functions}) < len(functions):
            raise ApiError("tools holds two functions of the same name.", "tools")
        if named := isinstance(choice, NamedTool):
            functions = [each for each in functions if each.name == choice.function.name]
        required = named or choice == "required"
        if required and not functions:
            message = "tool_choice asks for a function that tools does not have."
            raise ApiError(message, "tool_choice")
        parallel = self.parallel_tool_calls and not named
        return ToolUse(tuple(functions), required, parallel) if functions else None


def read(body: Body) -> ChatBody:
    return openai_request.read(body, ChatBody, openai_request.UNSUPPORTED)


def parse(body: Body) -> GenerationRequest:
    asked = read(body)
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    own_options = {
        "hides_reasoning": not asked.include_reasoning,
        "named_tool": isinstance(asked.tool_choice, NamedTool),
    }
    return GenerationRequest(
        inputs=asked.inputs(),
        sampling=replace(asked, max_tokens=asked.max_completion_tokens or asked.max_tokens),
        model=asked.model,
        logprobs=asked.top_logprobs if asked.logprobs else None,
        prompt_logprobs=asked.prompt_logprobs,
        tool_use=asked.tool_use(),
        constraint=asked.constraint(),
        parses_reasoning=True,
        cache_salt=asked.cache_salt,
        priority=asked.priority,
        stream=asked.stream,
        reply_options=asked.reply_options() | own_options,
    )


class ChatReply(OpenAIReply):
    def __init__(self, task: Task, token_bytes: TokenBytes) -> None:
        kind = "chat.completion.chunk" if task.stream else "chat.completion"
        super().__init__(task, token_bytes, "chatcmpl", kind)
        self._calls: Counter[int] = Counter()  # how many each choice has begun

    def envelope(self, choices: list[Json]) -> Json:
        """As in vLLM, a chat has its prompt's logprobs and token ids at the top level."""
        body = super().envelope(choices)
        for choice in choices:
            if "prompt_logprobs" in choice:
                body["prompt_logprobs"] = choice.pop("prompt_logprobs")
            if "prompt_token_ids" in choice:
                body["prompt_token_ids"] = choice["prompt_token_ids"]
        return body

    def content(self, choice: int, tokens: Sequence[NewToken], first: bool) -> Json:
        parts = [part for token in tokens for part in token.parts]
        message = ({"role": "assistant"} if first else {}) | self._message(choice, parts)
        rows = [token.logprobs.entries for token in tokens if token.logprobs]
        fields = {
            "delta" if self.task.stream else "message": message,
            "logprobs": self.formats.for_chat(rows) if rows else None,
        }
        # OpenAI ends a named call with "stop".
        ended_well = ended_by_model(tokens[-1], self.task)
        called = ended_well and self._calls[choice] and not self.options.named_tool
        return fields | {"finish_reason": "tool_calls"} if called else fields

    def _message(self, choice: int, parts: Sequence[Part]) -> Json:
        content = "".join(text for kind, text in parts if kind == "content")
        reasoning = "".join(text for kind, text in parts if kind == "reasoning")
        calls = self._new_in_calls(choice, parts)
        message: Json = {"content": None if calls and not content else content}
        if reasoning and not self.options.hides_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            indexed = [{"index": number} | call for number, call in calls.items()]
            message["tool_calls"] = indexed if self.task.stream else list(calls.values())
        return message

    def _new_in_calls(self, choice: int, parts: Sequence[Part]) -> dict[int, Json]:
        """What `parts` add to each tool call, by the call's number. A call's id comes from the
        task's, so that it stays the same after a failover."""
        calls: dict[int, Json] = {}
        for kind, text in parts:
            begun = self._calls[choice]
            if kind == "name":
                calls[begun] = {
                    "id": f"call_{self.task.id[:16]}_{choice}_{begun}",
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                self._calls[choice] += 1
            elif kind == "arguments":
                call = calls.setdefault(begun - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        return calls


DIALECT = Dialect("/v1/chat/completions", "messages", parse, ChatReply, OpenAIStream())
