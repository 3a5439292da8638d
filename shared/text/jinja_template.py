"""One Jinja template, and the form in which it takes messages. Templates declare nothing, so Baton
finds that out by rendering short conversations and looking at what they show."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jinja2
from msgspec.structs import replace

from baton.shared.protocol.messages import FunctionCall, Message, ToolCall
from baton.shared.text.call_syntax import arguments_as_text, arguments_of
from baton.shared.text.effort import obeyed_efforts
from baton.shared.text.tokenizer import Tokenizer

# How a template takes the content of one role: as one text, as a list of parts, either way, or as a
# list of which it reads only the first part.
ContentForm = Literal["text", "parts", "either", "one part"]
Spelling = Callable[[FunctionCall], object]  # gives a call's arguments as an object or as text
_Plain = dict[str, Any]

_PROBE, _SECOND, _UNREAD, _TOOL = "baton_probe", "baton_second", "baton_unread", "baton_tool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _TOOL, "description": "Any.", "parameters": _PARAMETERS},
    }
]
_QUESTION = Message("user", "?")
_CALL_ID = "123456789"  # Mistral's templates want nine characters.
_CALL = Message("assistant", tool_calls=[ToolCall(FunctionCall("f", {"key": _PROBE}), _CALL_ID)])
_EMPTY_CALL = Message("assistant", tool_calls=[ToolCall(FunctionCall("f"), _CALL_ID)])

_HERMES_CALL = re.compile(r'<tool_call>\s*\{[^<]*"name"[^<]*\}\s*</tool_call>')
_OTHER_CALLS = re.compile(
    r"<function[=_ >]|<arg_key>|<invoke|\[TOOL_CALLS]|<\|python_tag\|>|<\|tool_call|functools\["
    r'|"parameters": dictionary|\[func_name'
)


class JinjaTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str, with_tools: bool) -> None:
        """`with_tools` says whether it is for conversations that offer tools. A source that is not
        valid raises `jinja2.TemplateSyntaxError`."""
        self.source = source
        self._pretrained = tokenizer.pretrained
        self._probe_tools = _TOOLS if with_tools else None
        self._spelling: Spelling = arguments_of
        self._forms: dict[str, ContentForm] = {}  # for the roles whose content it shows
        self._find_form([], "user", [])
        self._find_form([], "system", [_QUESTION])
        self._find_form([_QUESTION], "assistant", [_QUESTION])
        self.shows_tools = _TOOL in self._probe([_QUESTION])
        self.shows_calls = self._find_spelling()
        call = _EMPTY_CALL if self.shows_calls else Message("assistant", "!")
        self._find_form([_QUESTION, call], "tool", [])
        if re.search("""['"]developer['"]""", source):  # Others would only print the role's name.
            self._find_form([], "developer", [_QUESTION])
        answered, later = [_QUESTION, Message("assistant", "!")], Message("system", _PROBE)
        shows_later = _PROBE in self._probe([*answered, later, _QUESTION])
        self.has_one_system_message = "system" in self._forms and not shows_later
        self.wants_turns = "user" in self._forms and not self._probe([_QUESTION, _QUESTION])
        # The values of `reasoning_effort` that it obeys.
        self.efforts = obeyed_efforts(source, lambda given: self._probe([_QUESTION], **given))

    def leaves_out(self, role: str) -> bool:
        """Whether it drops or refuses the role. If not even a user's text shows, as when a template
        needs a variable from the request, the probes tell nothing."""
        return "user" in self._forms and role not in self._forms

    def with_known_role(self, message: Message) -> Message:
        is_unknown = message.role == "developer" and message.role not in self._forms
        return replace(message, role="system") if is_unknown else message

    def has_calls_unlike_hermes(self) -> bool:
        """Whether it writes calls, or asks the model to write them, in some other way than Qwen."""
        if self.shows_calls:
            calls = _HERMES_CALL.findall(self._probe([_QUESTION, _CALL]))
            return not any(_PROBE in call for call in calls)
        return bool(_OTHER_CALLS.search(self._probe([_QUESTION])))

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        return self._apply(list(map(self._plain, messages)), **variables)

    def _apply(self, messages: list[_Plain], **variables: Any) -> str:
        apply = self._pretrained.apply_chat_template
        return str(apply(messages, chat_template=self.source, tokenize=False, **variables))

    def _plain(self, message: Message) -> _Plain:
        """The message as the template takes it. transformers drops the keys that are None."""
        return {
            "role": message.role,
            "content": _content(message, self._forms.get(message.role, "text")),
            "name": message.name,
            "reasoning": message.reasoning,
            "reasoning_content": message.reasoning or message.reasoning_content,
            "tool_calls": list(map(self._plain_call, message.tool_calls or ())) or None,
            "tool_call_id": message.tool_call_id,
        }

    def _plain_call(self, call: ToolCall) -> _Plain:
        function = {"name": call.function.name, "arguments": self._spelling(call.function)}
        plain = {"id": call.id, "type": call.type or "function", "function": function}
        return {key: value for key, value in plain.items() if value is not None}

    def _probe(self, messages: Sequence[Message | _Plain], **variables: Any) -> str:
        """The prompt for these messages, or nothing if the template refuses them."""
        plain = [self._plain(each) if isinstance(each, Message) else each for each in messages]
        try:
            return self._apply(
                plain, tools=self._probe_tools, add_generation_prompt=True, **variables
            )
        except jinja2.TemplateSyntaxError:
            raise
        except Exception:  # A template is a program, and may raise anything.
            return ""

    def _find_form(self, before: list[Message], role: str, after: list[Message]) -> None:
        def prompt(content: object) -> str:
            result = {"name": "f", "tool_call_id": _CALL_ID} if role == "tool" else {}
            return self._probe([*before, {"role": role, "content": content} | result, *after])

        takes_text = _PROBE in prompt(_PROBE)
        # A template that prints a list whole, without reading its parts, gives away the extra key.
        shown = prompt([{"type": "text", "text": text, _UNREAD: ""} for text in (_PROBE, _SECOND)])
        reads_parts = _PROBE in shown and _UNREAD not in shown
        if reads_parts and _SECOND in shown:
            self._forms[role] = "either" if takes_text else "parts"
        elif takes_text or reads_parts:
            self._forms[role] = "text" if takes_text else "one part"

    def _find_spelling(self) -> bool:
        """Returns whether the template shows a call in either spelling."""
        for spelling in (arguments_of, arguments_as_text):
            self._spelling = spelling
            if _PROBE in self._probe([_QUESTION, _CALL]):
                return True
        return False


def _content(message: Message, form: ContentForm) -> object:
    if form == "text" or (form == "either" and not isinstance(message.content, list)):
        return message.text
    texts = [message.text] if form == "one part" else message.texts
    return [{"type": "text", "text": text} for text in texts]
