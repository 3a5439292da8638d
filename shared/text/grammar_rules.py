"""The rules of one grammar, in llguidance's dialect of Lark.

Its lexer is greedy and never steps back: of the terminals that may come next, the one that goes on
longest wins. So no terminal may be a prefix of another whose text the first could also lead to.
"""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import LLMatcher, LLParserLimits

# An object's every key is an item of the parser, in every option of a union.
LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=50_000, step_max_items=500_000)


class Rules:
    """Collects a grammar's rules. A method returns an expression, and adds the rules it needs."""

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the ids of the model's special tokens."""
        self._special = special
        longest_first = sorted(special, key=len, reverse=True)
        self._finder = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines = ["TEXT: /(?s:.*)/", r"SPACE: /[ \t\r\n]{1,64}/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def name(self, stem: str = "rule") -> str:
        """A new name, for a rule that is used before it is added."""
        self._count += 1
        return f"{stem}{self._count}"

    def add(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def define(self, body: str, stem: str = "rule", options: str = "") -> str:
        """The name of a rule with this body. A `stem` in capitals makes it a terminal."""
        if (key := (body, stem, options)) not in self._names:
            self._names[key] = self.name(stem)
            self.add(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.define(body, "T")

    def either(self, options: Iterable[str]) -> str:
        return self.define(" | ".join(options))

    def pieces(self, text: str) -> list[str | int]:
        """The ids of a text's special tokens, and the text between them."""
        return [self._special.get(piece, piece) for piece in self._finder.split(text) if piece]

    def literal(self, text: str) -> str:
        return spelled(self.pieces(text))

    def through(self, marker: str, text: str = "TEXT") -> str:
        """A terminal's text, up to and including the first `marker`. That may also be spelled out
        in ordinary tokens, which the parser cannot tell from the special token."""
        quoted = json.dumps(marker)
        if text != "TEXT":
            text = self.terminal(f"({text}) & ~(TEXT {quoted} TEXT)")
        options = [self.define(f"{text} {quoted}", options="[lazy]")]
        first, *rest = self.pieces(marker)
        if isinstance(first, int):
            options.append(f"{text}{'?' * (text == 'TEXT')} {spelled([first, *rest])}")
        elif rest:
            options.append(f"{self.terminal(f'{text} {json.dumps(first)}')} {spelled(rest)}")
        return self.either(options)


def spelled(pieces: Iterable[str | int]) -> str:
    return " ".join(f"<[{each}]>" if isinstance(each, int) else json.dumps(each) for each in pieces)


def fault_in(expression: str) -> str:
    """Why llguidance cannot compile an expression that needs no other rule, or "" if it can."""
    grammar = LLMatcher.grammar_from_lark(f"start: {expression}")
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if failed else ""
