"""Tells an answer's reasoning from the rest of it, before the text is searched for stop strings.

The parser does the same later, but it may only see text that no stop string can take back.
"""

from typing import Literal

from baton.shared.protocol.task import OutputFormat
from baton.shared.text import harmony
from baton.shared.text.reasoning import REASONING_FORMATS
from baton.shared.text.scanner import Reading, Scanner
from baton.shared.text.tool_formats import TOOL_FORMATS

_Stage = Literal["opening", "thought", "gap", "answer"]
_FIRST_STAGE: dict[str, _Stage] = {"none": "answer", "possible": "opening", "begun": "thought"}


class ThoughtSplitter:
    def __init__(self, form: OutputFormat) -> None:
        triggers = TOOL_FORMATS[form.tool_format].triggers if form.tool_format else ()
        self._tags = REASONING_FORMATS[form.reasoning_format]
        self.endings = (self._tags.closing, *triggers)
        self._stage = _FIRST_STAGE[form.reasoning]
        self._held = ""  # what may be the beginning of the opening tag
        self._recent = ""  # the end of the thought, in which an ending may have begun

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the text's reasoning, with its tags and the white space after them, and the rest.
        Nothing is held back after the `last` text."""
        if self._stage == "opening":
            text, self._held = self._held + text, ""
            if text.startswith(self._tags.openings):
                self._stage = "thought"
            elif any(each.startswith(text) for each in self._tags.openings) and not last:
                self._held, text = text, ""
            else:
                self._stage = "answer"
        end = self._end_of_thought(text) if self._stage == "thought" else 0
        if self._stage == "gap":
            end = len(text) - len(text[end:].lstrip(" \n"))
            self._stage = "gap" if end == len(text) else "answer"
        return text[:end], text[end:]

    def _end_of_thought(self, text: str) -> int:
        seen = self._recent + text
        if found := [(seen.index(each), each) for each in self.endings if each in seen]:
            start, ending = min(found)
            self._stage = "gap" if ending == self._tags.closing else "answer"
            return start + len(ending) - len(self._recent)
        self._recent = seen[-max(map(len, self.endings)) :]
        return len(text)


class HarmonySplitter:
    """In Harmony, reasoning may follow content too. Headers count as reasoning."""

    endings = (harmony.END,)

    def __init__(self, form: OutputFormat) -> None:
        self._scan = Scanner()
        self._runs: list[str] = []
        self._reading = self._read(form)

    def split(self, text: str, last: bool) -> list[str]:
        """Returns reasoning and the rest by turns, beginning with reasoning."""
        self._scan.text, self._scan.ended, self._runs = self._scan.text + text, last, []
        next(self._reading)
        return self._runs

    def _read(self, form: OutputFormat) -> Reading[None]:
        def emit(kind: harmony.Kind, text: str) -> None:
            self._runs += ("", text) if kind == "content" else (text, "")

        yield from harmony.read_messages(self._scan, form, emit)
        yield from self._scan.rest(lambda arguments: emit("content", arguments))
