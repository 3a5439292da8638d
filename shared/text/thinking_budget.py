"""Closes an answer's reasoning once it has had its number of tokens."""

import copy
from collections.abc import Sequence

from baton.shared.protocol.task import OutputFormat
from baton.shared.text import harmony
from baton.shared.text.reasoning import REASONING_FORMATS
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS

_START = b"\xff"  # It stands before an answer. No text holds this byte.


class ThinkingBudget:
    """Counts one answer's reasoning tokens, and forces the closing tag when they are used up.

    Its state depends on the answer's tokens alone, so a replay restores it. It looks for the tags
    in the tokens' bytes, because a model may spell a tag in several ways.
    """

    def __init__(self, tokens: int, form: OutputFormat, tokenizer: Tokenizer) -> None:
        tags = REASONING_FORMATS[form.reasoning_format]
        self._closing = self._next_closing = tuple(tokenizer.encode(tags.closing, False))
        if harmony.is_harmony(form):
            # A call may follow the first closing. If more reasoning does, the second forbids both.
            self._next_closing = tuple(tokenizer.encode(harmony.END, False))
            start, endings = harmony.ASSISTANT.encode(), [harmony.END]
        else:
            triggers = TOOL_FORMATS[form.tool_format].triggers if form.tool_format else ()
            start, endings = _START, [tags.closing, *triggers]
        self._openings = [start + each.encode() for each in tags.openings]
        self._endings = [each.encode() for each in endings]
        self._longest = max(map(len, (*self._openings, *self._endings)))
        self._token_bytes = tokenizer.token_bytes
        self._left = tokens
        self._is_thinking = form.reasoning == "begun"
        self._recent = b"" if self._is_thinking else start
        self._written = 0  # tokens of the closing

    @property
    def forced(self) -> int | None:
        """The token that must come next, if one must."""
        if self._written or (self._is_thinking and self._left <= 0):
            return self._next_closing[self._written]
        return None

    def push(self, token: int) -> None:
        self._written = self._written + 1 if token == self.forced else 0
        if self._written == len(self._next_closing):
            self._written, self._next_closing = 0, self._closing
        self._left -= self._is_thinking
        seen = self._recent + self._token_bytes(token)
        for tag in self._endings if self._is_thinking else self._openings:
            if tag in seen:
                self._is_thinking, seen = not self._is_thinking, seen.partition(tag)[2]
                break
        self._recent = seen[-self._longest :]

    def usable(self, drafts: Sequence[int]) -> int:
        """How many of the drafts a step may verify. It must sample no token that is forced, other
        than its first."""
        ahead = copy.copy(self)
        for count, draft in enumerate(drafts):
            ahead.push(draft)
            if self.forced is not None or ahead.forced is not None:
                return count
        return len(drafts)

    def masks(self, of_grammar: list[bytes]) -> list[bytes]:
        """A step's masks, given those of the grammar if there is one. The closing waits while the
        grammar forbids it, as in the middle of a character."""
        if (token := self.forced) is None:
            return of_grammar
        place, bit = token // 8, 1 << token % 8
        if of_grammar and not of_grammar[0][place] & bit:
            return of_grammar
        return [bytes(place) + bytes([bit])]
