"""From a conversation to a prompt, with the model's own template. Templates run sandboxed."""

import json
import os
from collections.abc import Mapping, Sequence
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
from baton.shared.protocol.requests import Message


def special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and so on."""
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
    """As templates expect it: one string of content, and no `developer` role."""
    content = message.content or ""
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    role = "system" if message.role == "developer" else message.role
    return {**msgspec.to_builtins(message), "role": role, "content": text}


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """What templates on the hub are written against."""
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


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None = None) -> None:
        self._special_tokens = special_tokens(folder)
        try:
            source = _source(folder, override)
            self._template = None if source is None else _environment().from_string(source)
        except (jinja2.TemplateSyntaxError, UnicodeDecodeError, OSError) as error:
            raise SetupError(f"Cannot use the chat template: {error}") from None

    @property
    def exists(self) -> bool:
        return self._template is not None

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool, options: Mapping[str, Any]
    ) -> str:
        if self._template is None:
            raise ApiError(
                "The model has no chat template. Give one with --chat-template.", "messages"
            )
        variables = {"tools": None, "documents": None, **self._special_tokens, **options}
        variables["messages"] = [plain_message(message) for message in messages]
        variables["add_generation_prompt"] = add_generation_prompt
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None
