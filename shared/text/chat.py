"""Renders a conversation as a prompt with the model's chat template, which runs in a sandbox."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.shared.errors import SetupError
from baton.shared.models.hub import read_json
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import (
    Conversation,
    Function,
    FunctionCall,
    Message,
    Tool,
    ToolCall,
)
from baton.shared.text.tool_formats import (
    ToolFormat,
    arguments_of,
    format_in,
    instructions,
    to_json,
)


def special_tokens(folder: Path) -> dict[str, str]:
    """The texts of `bos_token`, `eos_token` and so on, from tokenizer_config.json."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in _tokenizer_config(folder).items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def plain_message(message: Message) -> dict[str, Any]:
    """The message as templates expect it: one string of content, and no `developer` role."""
    content = message.content or ""
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    role = "system" if message.role == "developer" else message.role
    return {**msgspec.to_builtins(message), "role": role, "content": text}


def with_calls_as_text(message: Message, calls: ToolFormat) -> Message:
    """Writes a message's tool calls into its content."""
    if not message.tool_calls:
        return message
    text = plain_message(message)["content"]
    text += calls.gap if text or calls.dsml else ""
    text += calls.write([call.function for call in message.tool_calls])
    return msgspec.structs.replace(message, content=text, tool_calls=None)


def with_instructions(
    messages: Sequence[Message], tools: Sequence[Any], calls: ToolFormat
) -> list[Message]:
    """Describes the tools in the system message."""
    text = instructions(calls, [tool["function"] for tool in msgspec.to_builtins(tools)])
    if messages[0].role != "system":
        return [Message("system", text), *messages]
    return [Message("system", f"{plain_message(messages[0])['content']}\n\n{text}"), *messages[1:]]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """The Jinja environment that templates on the hub are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _source(folder: Path, override: str | None) -> str | None:
    if override is not None and not os.path.isfile(override):
        if "{" not in override:
            raise SetupError(f"--chat-template {override} is neither a file nor a template.")
        return override
    file = folder / "chat_template.jinja" if override is None else Path(override)
    if file.exists():
        return file.read_text(encoding="utf-8-sig")
    source = _tokenizer_config(folder).get("chat_template")
    if isinstance(source, list):
        return next((item["template"] for item in source if item["name"] == "default"), None)
    return source


_PROBE = "baton_probe"
_QUESTION = Message("user", "?")
Spelling = Callable[[FunctionCall], object]  # gives a call's arguments as an object or as text


def _arguments_as_text(call: FunctionCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else to_json(arguments_of(call))


class ChatTemplate:
    """Not every template shows tools and earlier tool calls. This class renders a probe to find
    out, and writes whatever the template would leave out into the messages' text."""

    def __init__(
        self, folder: Path, override: str | None = None, calls: ToolFormat | None = None
    ) -> None:
        self._special_tokens = special_tokens(folder)
        try:
            source = _source(folder, override)
            self._template = None if source is None else _environment().from_string(source)
        except (jinja2.TemplateSyntaxError, UnicodeDecodeError, OSError) as error:
            raise SetupError(f"Cannot use the chat template: {error}") from None
        self.tool_format = calls or format_in(source or "")

    @property
    def exists(self) -> bool:
        return self._template is not None

    def render(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, conversation.tools
        if tools and not self._shows_tools:
            messages = with_instructions(messages, tools, self.tool_format)
        spelling = self._spelling if any(message.tool_calls for message in messages) else None
        if spelling is None:
            messages = [with_calls_as_text(message, self.tool_format) for message in messages]
        variables = dict(conversation.chat_template_kwargs)
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        variables |= {"tools": msgspec.to_builtins(tools)} if tools else {}
        return self._render(messages, variables, spelling or arguments_of)

    def _render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], spelling: Spelling
    ) -> str:
        if self._template is None:
            raise ApiError(
                "The model has no chat template. Give one with --chat-template.", "messages"
            )
        plain = [plain_message(message) for message in messages]
        for message, fields in zip(messages, plain, strict=True):
            if message.reasoning:
                fields["reasoning_content"] = message.reasoning  # as templates know it
            for at, call in enumerate(message.tool_calls or ()):
                fields["tool_calls"][at]["function"]["arguments"] = spelling(call.function)
        unset = {"tools": None, "documents": None, **self._special_tokens}
        try:
            return self._template.render({**unset, **variables, "messages": plain})
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None

    def _shows_probe(
        self, messages: Sequence[Message], tools: object = None, spelling: Spelling = arguments_of
    ) -> bool:
        try:
            variables = {"tools": tools, "add_generation_prompt": True}
            return _PROBE in self._render(messages, variables, spelling)
        except ApiError:
            return False

    @functools.cached_property
    def _shows_tools(self) -> bool:
        tool = Tool(Function(_PROBE, "", {"type": "object", "properties": {}}))
        return self._shows_probe([_QUESTION], msgspec.to_builtins([tool]))

    @functools.cached_property
    def _spelling(self) -> Spelling | None:
        """The form in which the template takes a call's arguments, or None if it shows no calls."""
        call = ToolCall(FunctionCall("f", {"key": _PROBE}), id="123456789")
        talk = [_QUESTION, Message("assistant", tool_calls=[call])]
        spellings: list[Spelling] = [arguments_of, _arguments_as_text]
        return next((each for each in spellings if self._shows_probe(talk, None, each)), None)
