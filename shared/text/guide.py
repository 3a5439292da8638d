"""Which tokens a grammar allows next, by llguidance."""

import functools
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.shared.protocol.errors import ApiError
from baton.shared.text import vetting
from baton.shared.text.form import AnswerForm
from baton.shared.text.grammar import Grammar
from baton.shared.text.tokenizer import Tokenizer

_REMEMBERED = 32  # compiled grammars
_FIRST_SECONDS, _MASK_SECONDS = 0.5, 0.02  # A usual mask takes well under 1 ms.
_LIMITS = LLParserLimits(verbose_errors=False)


@dataclass
class _Allowance:
    """The processor time that a request's masks may still take. Every stream waits for them."""

    seconds: float = _FIRST_SECONDS

    def mask(self, matcher: LLMatcher) -> bytes:
        start, mask = time.thread_time(), matcher.compute_bitmask()
        spent = time.thread_time() - start
        self.seconds = min(self.seconds + _MASK_SECONDS, _FIRST_SECONDS) - spent
        return mask


@dataclass(frozen=True)
class Guide:
    """One answer's place in its grammar. It depends on the answer's tokens alone."""

    matcher: LLMatcher
    field: str
    allowance: _Allowance

    @property
    def failure(self) -> ApiError | None:
        if self.allowance.seconds < 0:
            return _refusal(self.field, "it takes too long for each token")
        return _refusal(self.field, self.matcher.get_error()) if self.matcher.is_error() else None

    def copy(self) -> "Guide":
        return Guide(self.matcher.deep_copy(), self.field, self.allowance)

    def push(self, token: int) -> None:
        self.matcher.consume_token(token)

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """For the next token, and for the one after each draft that the grammar can go on from.
        There are none after a failure."""
        if self.failure:
            return []
        masks = [self.allowance.mask(self.matcher)]
        ahead = self.copy() if drafts else self
        for draft in drafts:
            if not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            ahead.push(draft)
            mask = self.allowance.mask(ahead.matcher)
            if ahead.failure:
                break
            masks.append(mask)
        return masks


class Guides:
    """Compiling may take a second, so it is for a thread other than the event loop's."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]
    ) -> None:
        self._file = folder / "tokenizer.json"
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)
        self._compile = functools.lru_cache(_REMEMBERED)(self._compile_anew)

    def of(self, form: AnswerForm, field: str) -> Guide:
        """It is shared: only copies of it may advance."""
        if not self._end_tokens:
            raise _refusal(field, "the model has no token that ends an answer")
        try:
            guide = Guide(self._compile(str(Grammar(form, self._pieces))), field, _Allowance())
        except ValueError as error:
            raise _refusal(field, str(error)) from None
        if failure := guide.failure:
            raise failure
        return guide

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        size = max(self._vocabulary, self._tokenizer.size)
        return LLTokenizer(self._file.read_text(encoding="utf-8"), size, self._end_tokens)

    def _compile_anew(self, grammar: str) -> LLMatcher:
        source = LLMatcher.grammar_from_lark(grammar)
        if not vetting.is_safe(source, self._tokens.vocab_size):
            raise ValueError("it is too large or too deep to compile")
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # A grammar that nothing matches shows only now.
        return matcher

    @functools.cached_property
    def _special(self) -> tuple[re.Pattern[str], dict[str, int]]:
        added = self._tokenizer.added_tokens().items()
        ids = {text: token for text, token in added if self._tokens.is_special_token(token)}
        longest_first = sorted(ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"), ids

    def _pieces(self, text: str) -> list[str | int]:
        pattern, ids = self._special
        return [ids.get(piece, piece) for piece in pattern.split(text) if piece]


def _refusal(field: str, reason: str) -> ApiError:
    """llguidance names the place in a grammar that the client never saw."""
    reason = re.sub(r"\Aat \d+\(\d+\): |<non-verbose/>|\n\s*\d+ \|.*", "", reason, flags=re.DOTALL)
    reason = "nothing matches it" if reason.startswith("NoExtension") else reason
    return ApiError(f"{field} cannot be enforced: {' '.join(reason.split())[:300]}", field)
