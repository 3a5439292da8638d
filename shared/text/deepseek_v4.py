"""DeepSeek-V4's chat encoding, written out here because the model ships no chat template."""

import ast
import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from baton.shared.errors import SetupError
from baton.shared.models.model_folder import DEEPSEEK_V4_ENCODER
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation, Message
from baton.shared.text import rewriting
from baton.shared.text.call_syntax import DSML, ToolFormat, to_json
from baton.shared.text.effort import Variables, is_thinking, with_effort
from baton.shared.text.reasoning import END_THINK, THINK
from baton.shared.text.tool_formats import TOOL_FORMATS, deepseek_tag

_DEFAULT_EFFORT = "high"  # as in vLLM
_FROM_USER = "user", "developer", "tool"


class Wording(msgspec.Struct, frozen=True, rename="upper"):
    """The sentences that the model was trained with, under their names in DeepSeek's encoder. They
    differ between releases that config.json does not tell apart."""

    tools_template: Annotated[str, msgspec.Meta(pattern=r"\{tool_schemas\}")] | None = None
    reasoning_effort_prompts: dict[str, str] = {}
    reasoning_effort_max: str | None = None  # The first release has only this.

    @classmethod
    def read(cls, folder: Path) -> "Wording":
        """Takes the constants from the checkpoint's encoder, if it has one, without running it."""
        if not (file := folder / DEEPSEEK_V4_ENCODER).is_file():
            return cls()
        try:
            return msgspec.convert(_constants(file.read_bytes()), cls)
        except (OSError, SyntaxError, ValueError, msgspec.ValidationError) as error:
            raise SetupError(f"Cannot read the chat encoding in {file}: {error}") from None

    @property
    def efforts(self) -> dict[str, str]:
        """The text that opens the prompt, for each effort."""
        highest = {"max": self.reasoning_effort_max} if self.reasoning_effort_max else {}
        return self.reasoning_effort_prompts or {_DEFAULT_EFFORT: ""} | highest


def _constants(source: bytes) -> dict[str, object]:
    found = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                with contextlib.suppress(ValueError, TypeError):  # It is not a literal.
                    found[name] = ast.literal_eval(value)
    return found


class DeepseekV4Chat:
    has_foreign_calls = False

    def __init__(
        self, wording: Wording, tool_format: ToolFormat = TOOL_FORMATS["deepseek_v4"]
    ) -> None:
        self._wording = wording
        self.tool_format = tool_format
        self.sources = ("deepseek_v4", msgspec.json.encode(wording).decode())

    def render(self, conversation: Conversation) -> str:
        messages = rewriting.with_results_in_order(conversation.messages)
        options = with_effort(conversation, ["none", *self._wording.efforts])
        preface = self._preface(options)
        thinking = preface is not None
        if tools := rewriting.tool_objects(conversation):
            messages = self._with_tools(messages, tools)
        # Without tools, reasoning is kept only from the last question on.
        asks = (at for at, message in enumerate(messages) if message.role in _FROM_USER)
        drops = options.get("drop_thinking", True) and not tools
        kept_from = max(asks, default=0) if drops else 0

        pieces = [deepseek_tag("begin of sentence"), preface or ""]
        runs = itertools.groupby(enumerate(messages), lambda each: each[1].role in _FROM_USER)
        for is_from_user, run in runs:
            if is_from_user:
                pieces += deepseek_tag("User"), "\n\n".join(_text(each) for _, each in run)
            else:
                pieces += (self._turn(each, thinking and at >= kept_from) for at, each in run)
        if conversation.add_generation_prompt:
            pieces += deepseek_tag("Assistant"), THINK if thinking else END_THINK
        return "".join(pieces)

    def _preface(self, options: Variables) -> str | None:
        """The text for the request's effort, or None if the model is not to think."""
        effort, known = options.get("reasoning_effort") or _DEFAULT_EFFORT, self._wording.efforts
        if effort == "none" or not is_thinking(options, default=True):
            return None
        if not isinstance(effort, str) or effort not in known:
            field, takes = "chat_template_kwargs", ", ".join(["none", *known])
            raise ApiError(f"{field}.reasoning_effort must be one of {takes}.", field)
        return known[effort]

    def _with_tools(
        self, messages: Sequence[Message], tools: Sequence[rewriting.ToolObject]
    ) -> list[Message]:
        text = self._wording.tools_template
        if text is None or self.tool_format is not TOOL_FORMATS["deepseek_v4"]:
            return rewriting.with_instructions(messages, tools, self.tool_format)
        fields = {
            "dsml_token": DSML,
            "thinking_start_token": THINK,
            "thinking_end_token": END_THINK,
            "tool_schemas": "\n".join(to_json(tool["function"]) for tool in tools),
        }
        for name, value in fields.items():  # `format` would let the checkpoint read attributes.
            text = text.replace(f"{{{name}}}", value)
        if messages[0].role != "system":
            messages = [Message("system"), *messages]
        return [Message("system", f"{_text(messages[0])}\n\n{text}"), *messages[1:]]

    def _turn(self, message: Message, with_reasoning: bool) -> str:
        if message.role == "system":
            return _text(message)
        reasoning = message.reasoning or message.reasoning_content or ""
        opening = deepseek_tag("Assistant") + (THINK + reasoning) * with_reasoning + END_THINK
        calls = rewriting.with_calls_as_text(
            Message("assistant", tool_calls=message.tool_calls), self.tool_format
        )
        return opening + _text(message) + calls.text + deepseek_tag("end of sentence")


def _text(message: Message) -> str:
    text = "\n\n".join(message.texts)
    return f"<tool_result>{text}</tool_result>" if message.role == "tool" else text
