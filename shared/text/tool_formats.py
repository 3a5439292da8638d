"""How each model family writes tool calls, and which format a chat template uses."""

import hashlib
import re
from collections.abc import Container

from baton.shared.protocol.messages import ToolCall
from baton.shared.text import harmony
from baton.shared.text.call_syntax import DSML, GEMMA_QUOTE, ArgumentTags, CallId, ToolFormat

_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_MISTRAL_ID = "[0-9A-Za-z]{9}"


def deepseek_tag(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', _SPACE)}{_BAR}>"


def _mistral_id(call: ToolCall, number: int) -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    if call.id and re.fullmatch(_MISTRAL_ID, call.id):
        return call.id
    return hashlib.sha256(str(number).encode()).hexdigest()[:9]


def _kimi_id(call: ToolCall, number: int) -> str:
    """Kimi's templates write a call's id in place of the function's name."""
    return f"functions.{call.function.name}:{number}"


def _dsml(name: str, block: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        triggers=(f"<{DSML}{block}>",),
        opening=f"<{DSML}{block}>\n",
        head=f'<{DSML}invoke name="',
        middle='">\n',
        tail=f"\n</{DSML}invoke>",
        separator="\n",
        closing=f"\n</{DSML}{block}>",
        gap="\n\n",
        syntax="dsml",
    )


def _glm(name: str, spacing: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        triggers=("<tool_call>",),
        head="<tool_call>",
        middle=spacing,
        tail="</tool_call>",
        separator=spacing,
        gap=spacing,
        syntax=ArgumentTags(
            key="<arg_key>",
            end_key="</arg_key>",
            value="<arg_value>",
            end_value="</arg_value>",
            spacing=spacing,
        ),
    )


_CALLS, _END_CALLS = deepseek_tag("tool calls begin"), deepseek_tag("tool calls end")
_CALL, _END_CALL = deepseek_tag("tool call begin"), deepseek_tag("tool call end")
_SEPARATOR = deepseek_tag("tool sep")

_FORMATS = (
    ToolFormat(
        name="granite",
        triggers=("<|tool_call|>", "<tool_call>"),  # The smaller models prefer the second.
        opening="<|tool_call|>[",
        head='{"name": "',
        middle='", "arguments": ',
        tail="}",
        separator=", ",
        closing="]",
    ),
    ToolFormat(
        name="hermes",
        triggers=("<tool_call>",),
        head='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        tail="}\n</tool_call>",
        separator="\n",
        gap="\n",
    ),
    ToolFormat(
        name="deepseek_v3",
        triggers=(_CALLS,),
        opening=_CALLS,
        head=f"{_CALL}function{_SEPARATOR}",
        middle="\n```json\n",
        tail=f"\n```{_END_CALL}",
        separator="\n",
        closing=_END_CALLS,
    ),
    ToolFormat(
        name="deepseek_v31",
        triggers=(_CALLS,),
        opening=_CALLS,
        head=_CALL,
        middle=_SEPARATOR,
        tail=_END_CALL,
        separator="",
        closing=_END_CALLS,
    ),
    _dsml("deepseek_v32", block="function_calls"),
    _dsml("deepseek_v4", block="tool_calls"),
    ToolFormat(
        name="qwen3_coder",
        triggers=("<tool_call>",),
        head="<tool_call>\n<function=",
        middle=">\n",
        tail="</function>\n</tool_call>",
        separator="\n",
        gap="\n\n",
        syntax=ArgumentTags(
            key="<parameter=",
            end_key=">",
            end_value="</parameter>",
            padding="\n",
            spacing="\n",
            constants={"None": "null", "True": "true", "False": "false"},  # as its template does
        ),
    ),
    ToolFormat(
        name="llama3_json",
        triggers=("<|python_tag|>",),
        opening="<|python_tag|>",
        head='{"name": "',
        middle='", "parameters": ',
        tail="}",
        separator="; ",
        untagged=True,
    ),
    ToolFormat(
        name="mistral",
        triggers=("[TOOL_CALLS]",),
        head="[TOOL_CALLS]",
        middle="[ARGS]",
        tail="",
        separator="",
        call_id=CallId(before="[CALL_ID]", pattern=_MISTRAL_ID),
        template_id=_mistral_id,
    ),
    ToolFormat(
        name="mistral_json",  # vLLM's `mistral` covers this older form too.
        triggers=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS][",
        head='{"name": "',
        middle='", "arguments": ',
        tail="}",
        separator=", ",
        closing="]",
        call_id=CallId(before=', "id": "', pattern=_MISTRAL_ID, after='"'),
        template_id=_mistral_id,
    ),
    _glm("glm45", spacing="\n"),
    _glm("glm47", spacing=""),
    ToolFormat(
        name="minimax_m2",
        triggers=("<minimax:tool_call>",),
        opening="<minimax:tool_call>\n",
        head='<invoke name="',
        middle='">\n',
        tail="</invoke>",
        separator="\n",
        closing="\n</minimax:tool_call>",
        gap="\n",
        syntax=ArgumentTags(
            key='<parameter name="', end_key='">', end_value="</parameter>", spacing="\n"
        ),
    ),
    ToolFormat(
        name="kimi_k2",
        triggers=("<|tool_calls_section_begin|>",),
        opening="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.",
        middle="<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        separator="",
        closing="<|tool_calls_section_end|>",
        call_id=CallId(before=":", pattern="[0-9]{1,9}", required=True),
        template_id=_kimi_id,
    ),
    ToolFormat(
        name="gemma4",
        triggers=("<|tool_call>",),
        head="<|tool_call>call:",
        middle="",
        tail="<tool_call|>",
        separator="",
        syntax="gemma",
    ),
    ToolFormat(  # This describes earlier calls. Harmony has a grammar and a parser of its own.
        name=harmony.TOOL_PARSER,
        triggers=(harmony.TO_FUNCTION,),
        head=harmony.TO_FUNCTION,
        middle=f"{harmony.COMMENTARY} json{harmony.MESSAGE}",
        tail=harmony.CALL,
        separator=harmony.ASSISTANT,
        other_markers=harmony.CONSTRAIN + harmony.END,
    ),
)
TOOL_FORMATS = {each.name: each for each in _FORMATS}
_ALIASES = {"qwen3_json": "hermes", "qwen3_xml": "qwen3_coder"}
TOOL_PARSERS = (*TOOL_FORMATS, *_ALIASES)

# A template uses the first of these formats whose texts it holds all.
_SIGNS = {
    harmony.TOOL_PARSER: harmony.SIGNS,
    "deepseek_v32": (DSML, "function_calls>"),
    "deepseek_v4": (DSML, "tool_calls>"),
    "deepseek_v3": (_CALLS, "```json"),
    "deepseek_v31": (_CALLS,),
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "llama3_json": ('"parameters": dictionary', "<|start_header_id|>"),
    "granite": ("<|tool_call|>",),
    "mistral": ("[TOOL_CALLS]", "[ARGS]"),
    "mistral_json": ("[TOOL_CALLS]",),
    "glm45": ("<tool_call>", "</arg_key>\n<arg_value>"),
    "glm47": ("<tool_call>", "</arg_key><arg_value>"),
    "minimax_m2": ("<minimax:tool_call>", '<parameter name="'),
    "kimi_k2": ("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"),
    "gemma4": ("<|tool_call>call:", GEMMA_QUOTE),
}


def format_in(template: str) -> ToolFormat:
    """The format that a chat template uses. A model without one is taught Qwen's (hermes)."""
    found = (name for name, signs in _SIGNS.items() if all(sign in template for sign in signs))
    return TOOL_FORMATS[next(found, "hermes")]


def format_named(parser: str, template: str = "", added_tokens: Container[str] = ()) -> ToolFormat:
    """The format for one of `TOOL_PARSERS`. Which form `mistral` means is told by the template, or
    else by the vocabulary."""
    if parser == "mistral":
        shown = template if "[TOOL_CALLS]" in template else added_tokens
        return TOOL_FORMATS["mistral" if "[ARGS]" in shown else "mistral_json"]
    return TOOL_FORMATS[_ALIASES.get(parser, parser)]
