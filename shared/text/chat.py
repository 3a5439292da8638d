"""Renders a conversation as a prompt. transformers runs the model's chat template, in a sandbox."""

import inspect
import os
from pathlib import Path

import jinja2

from baton.shared.errors import SetupError
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation
from baton.shared.text import rewriting
from baton.shared.text.effort import with_effort
from baton.shared.text.jinja_template import JinjaTemplate
from baton.shared.text.pretrained import read_template
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS, format_in, format_named

_VARIABLES = {"tools", "documents", "add_generation_prompt"}  # among apply_chat_template's own


class ChatTemplate:
    """The prompt is that of transformers' `apply_chat_template`, except that tools, calls and
    results which the template would leave out are written into the messages' text, and that
    calls get ids of the form that the template needs."""

    def __init__(
        self, tokenizer: Tokenizer, override: str | None = None, parser: str | None = None
    ) -> None:
        """`override` is a file, a template, or the name of one of the model's. `parser` names the
        format of tool calls, if it is not to be inferred."""
        pretrained = tokenizer.pretrained
        override = None if override is None else _given_source(override, pretrained.chat_template)
        self._plain = _template(tokenizer, override, with_tools=False)
        self._for_tools = for_tools = _template(tokenizer, override, with_tools=True)
        source = for_tools.source if for_tools else ""
        own = format_in(source)
        self.tool_format = format_named(parser, source, tokenizer.added_tokens()) if parser else own
        self._template_id = own.template_id
        # Whether the model has a format of its own that Baton lacks.
        self.has_foreign_calls = (
            parser is None
            and self.tool_format is TOOL_FORMATS["hermes"]
            and for_tools is not None
            and for_tools.has_calls_unlike_hermes()
        )
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "messages", "conversations"} - _VARIABLES
        self._absence = _why_absent(Path(pretrained.name_or_path))

    @property
    def exists(self) -> bool:
        return any(self.sources)

    @property
    def sources(self) -> tuple[str, ...]:
        """The templates for conversations without tools and with them."""
        return tuple(each.source if each else "" for each in (self._plain, self._for_tools))

    def render(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, rewriting.tool_objects(conversation)
        template, calls = self._for_tools if tools else self._plain, self.tool_format
        if template is None:
            raise ApiError(f"{self._absence} Give one with --chat-template.", "messages")
        if reserved := self._reserved & conversation.chat_template_kwargs.keys():
            field = "chat_template_kwargs"
            raise ApiError(f"{field} may not set {min(reserved)}.", field)
        messages = list(map(template.with_known_role, messages))
        if template.has_one_system_message:
            messages = rewriting.with_one_system_message(messages)
        if template.wants_turns:
            messages = rewriting.with_questions_joined(messages)
        if self._template_id:
            messages = rewriting.with_ids(messages, self._template_id)
        if tools and not template.shows_tools:
            has_system_role = not template.leaves_out("system")
            messages = rewriting.with_instructions(messages, tools, calls, has_system_role)
        if not template.shows_calls:
            messages = [rewriting.with_calls_as_text(message, calls) for message in messages]
        if template.leaves_out("tool"):
            messages = rewriting.with_results_from_user(messages)
        variables = {"add_generation_prompt": conversation.add_generation_prompt}
        variables |= with_effort(conversation, template.efforts)
        try:
            prompt = template.render(messages, **variables | ({"tools": tools} if tools else {}))
        except Exception as error:  # A template is a program, and may raise anything.
            reason = str(error)[:500]
            raise ApiError(
                f"The chat template refused the messages: {reason}", "messages"
            ) from None
        if not prompt:
            raise ApiError("The chat template made no text of the messages.", "messages")
        return prompt


def _given_source(given: str, own: object) -> str:
    if os.path.isfile(given):
        if not (source := read_template(Path(given))).strip():
            raise SetupError(f"The chat template {given} is empty.")
        return source
    if "{" not in given and not (isinstance(own, dict) and given in own):
        raise SetupError(f"--chat-template {given} is neither a file nor a template.")
    return given


def _template(tokenizer: Tokenizer, override: str | None, with_tools: bool) -> JinjaTemplate | None:
    """Returns the template for conversations with or without tools, if there is one. For those with
    tools, a checkpoint may have one named `tool_use`."""
    try:
        source = tokenizer.pretrained.get_chat_template(override, [] if with_tools else None)
    except ValueError:  # The checkpoint has none.
        return None
    try:
        return JinjaTemplate(tokenizer, source, with_tools) if source.strip() else None
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"Cannot use the chat template: line {error.lineno}: {error}") from None


def _why_absent(folder: Path) -> str:
    files = folder / "chat_template.jinja", folder / "additional_chat_templates/tool_use.jinja"
    for file in filter(Path.exists, files):
        if not read_template(file).strip():
            return f"The model's chat template, {file.name}, is empty."
    return "The model has no chat template."
