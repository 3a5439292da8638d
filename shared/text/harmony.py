"""Harmony, the format of gpt-oss. An answer is a series of messages, each of which is START, a
header, MESSAGE, its text and END. The header names a channel, and a recipient if it is a call.

The prompt has the first START. The answer's last message ends in RETURN or CALL in place of END.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal

from baton.shared.protocol.task import OutputFormat
from baton.shared.text.scanner import Reading, Scanner

TOOL_PARSER, REASONING_PARSER = "openai", "openai_gptoss"

START, MESSAGE, END = "<|start|>", "<|message|>", "<|end|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"
RETURN, CALL = "<|return|>", "<|call|>"
ASSISTANT = f"{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (CHANNEL + name for name in ("analysis", "commentary", "final"))
TO_FUNCTION = " to=functions."
SIGNS = (ASSISTANT, FINAL, MESSAGE)  # A template that holds all of these uses Harmony.

_RECIPIENT = " to="
_FUNCTION = re.compile(re.escape(TO_FUNCTION) + r"([^\s<]+)")

# A "header" is all that stands between two messages' texts.
Kind = Literal["header", "reasoning", "content"]
_FIRST_KIND: dict[str, Kind] = {"possible": "header", "begun": "reasoning", "none": "content"}


def is_harmony(form: OutputFormat) -> bool:
    """Whether such an answer may have further messages. Without tools, one whose prompt has opened
    the final channel is plain text."""
    parses = form.reasoning_format == REASONING_PARSER and form.reasoning != "none"
    return parses or form.tool_format == TOOL_PARSER


def read_messages(
    scan: Scanner, form: OutputFormat, emit: Callable[[Kind, str], None]
) -> Reading[str]:
    """Emits all the text with its kind. It returns only when a call's arguments come next, and
    then with the function's name."""
    kind = _FIRST_KIND[form.reasoning]
    while True:
        if kind == "header":
            header = yield from _header(scan, partial(emit, "header"))
            if form.tool_format and (function := _FUNCTION.search(header)):
                return function[1]
            kind = _kind_after(header)
        if kind == "content" and form.constrained and not (yield from scan.comes(END)):
            yield from scan.rest(partial(emit, kind))  # A JSON string may spell out a marker.
        yield from scan.until(partial(emit, kind), END)
        emit(kind := "header", END)


def _header(scan: Scanner, emit: Callable[[str], None]) -> Reading[str]:
    """Reads a message's header. It is empty if the model writes text where a header is due."""
    pieces: list[str] = []

    def keep(text: str) -> None:
        pieces.append(text)
        emit(text)

    if (yield from scan.comes(START, CHANNEL, _RECIPIENT, MESSAGE)):
        emit((yield from scan.until(keep, MESSAGE)))
    return "".join(pieces)


def _kind_after(header: str) -> Kind:
    """A message to a tool that the request has not offered is not meant for the user."""
    is_private = ANALYSIS in header or _RECIPIENT in header
    return "reasoning" if is_private and FINAL not in header else "content"
