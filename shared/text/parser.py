"""Splits an answer's text into reasoning, content and tool calls, as it arrives. The result is the
same wherever the text is cut."""

from functools import partial

from baton.shared.protocol.events import Part, PartKind
from baton.shared.protocol.task import OutputFormat, Signatures
from baton.shared.text import harmony
from baton.shared.text.call_parser import CallParser
from baton.shared.text.call_syntax import ToolFormat
from baton.shared.text.reasoning import REASONING_FORMATS, ReasoningFormat
from baton.shared.text.scanner import Reading, Scanner
from baton.shared.text.tool_formats import TOOL_FORMATS


class OutputParser:
    def __init__(self, form: OutputFormat, functions: Signatures) -> None:
        self._scan = Scanner()
        self._calls = CallParser(self._scan, self._emit, functions)
        self._parts: list[Part] = []
        self._reading = self._harmony(form) if harmony.is_harmony(form) else self._read(form)

    def push(self, text: str, last: bool) -> list[Part]:
        """Returns the parts that `text` completes. Nothing is held back after the `last`."""
        self._scan.text, self._scan.ended, self._parts = self._scan.text + text, last, []
        next(self._reading)
        return self._parts

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _read(self, form: OutputFormat) -> Reading[None]:
        content = partial(self._emit, "content")
        calls = TOOL_FORMATS[form.tool_format] if form.tool_format else None
        tags = REASONING_FORMATS[form.reasoning_format]
        if form.reasoning == "begun" or (
            form.reasoning == "possible" and (yield from self._scan.skips(*tags.openings))
        ):
            yield from self._reasoning(tags, calls)
        if calls and calls.untagged and (yield from self._calls.comes_untagged()):
            yield from self._calls.read(calls)
        if calls and not form.constrained:
            yield from self._scan.until(content, *calls.triggers, trim=True)
            yield from self._calls.read(calls)
        if calls and (yield from self._scan.skips(*calls.triggers)):
            yield from self._calls.read(calls)
        yield from self._scan.rest(content)

    def _harmony(self, form: OutputFormat) -> Reading[None]:
        """As in vLLM, a newline stands between two messages of one kind."""
        begun: set[str] = set()
        ended: set[str] = set()

        def emit(kind: harmony.Kind, text: str) -> None:
            if kind == "header":
                ended.update(begun)
            elif text:
                self._emit(kind, "\n" * (kind in ended) + text)
                begun.add(kind)
                ended.discard(kind)

        self._emit("name", (yield from harmony.read_messages(self._scan, form, emit)))
        yield from self._calls.json_object(partial(self._emit, "arguments"))
        yield from self._scan.rest(lambda _: None)

    def _reasoning(self, tags: ReasoningFormat, calls: ToolFormat | None) -> Reading[None]:
        """Reads from after the opening tag to the content. A call may end the reasoning too."""

        def framing(text: str) -> None:
            self._emit("content", text if tags.in_content else "")

        scan, emit = self._scan, partial(self._emit, "content" if tags.in_content else "reasoning")
        framing(tags.openings[0])
        ending = yield from scan.until(emit, tags.closing, *(calls.triggers if calls else ()))
        framing(tags.closing)
        if calls and ending != tags.closing:
            yield from self._calls.read(calls)
        while True:
            framing(scan.take(len(scan.text) - len(scan.text.lstrip(" \n"))))
            if scan.text:
                return
            yield
