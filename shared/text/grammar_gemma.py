"""Spells arguments in Gemma's notation, which is JSON with bare keys and unescaped strings."""

import json
import re

from baton.shared.text.call_syntax import BLANKS, GEMMA_KEY, GEMMA_NULL, GEMMA_QUOTE
from baton.shared.text.grammar_json import JsonWriter
from baton.shared.text.grammar_markup import bare_text
from baton.shared.text.grammar_schema import Constant, Node, Object, UnenforceableError, type_of


class GemmaWriter(JsonWriter):
    def _options(self, node: Node) -> list[str]:
        strings = [shape for shape in node.shapes if type_of(shape) == "string"]
        options = super()._options(Node([s for s in node.shapes if type_of(s) != "string"]))
        if Constant(None) in node.shapes:
            options.append(json.dumps(GEMMA_NULL))
        if not all(bare_text(Node([shape]), self) for shape in strings):
            what = "a string of this pattern or format"
            raise UnenforceableError(f"{what} is not supported in a strict schema for this model")
        return options + ([self._quoted(bare_text(Node(strings), self))] if strings else [])

    def _key(self, shape: Object, name: str | None) -> str:
        """Any key may be quoted, and one that holds punctuation must be."""
        if name is not None:
            quoted = json.dumps(name)
            bare = quoted if re.fullmatch(GEMMA_KEY, name) else ""
        else:
            declared = " | ".join(map(json.dumps, shape.properties))
            others = f" & ~({declared})" if declared else ""
            quoted, bare = f"TEXT{others}", f"/{GEMMA_KEY}/{others}"
        options = [f"{self._quoted(quoted)} {self._mark(':')}"]
        if bare:  # With its colon, it cannot be the beginning of another key.
            options.append(self._rules.terminal(f"({bare}) /{BLANKS}:{BLANKS}/"))
        return self._rules.either(options)

    def _quoted(self, text: str) -> str:
        return f"{self._rules.literal(GEMMA_QUOTE)} {self._rules.through(GEMMA_QUOTE, text)}"
