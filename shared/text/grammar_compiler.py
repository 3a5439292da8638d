"""Writes and compiles grammars for one model's vocabulary, with llguidance."""

import asyncio
import functools
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.task import Grammar, OutputFormat
from baton.shared.text import vetting
from baton.shared.text.grammar_builder import GrammarBuilder
from baton.shared.text.grammar_matcher import GrammarMatcher, refusal
from baton.shared.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarCompiler:
    """Compiling may take a second, so it happens on a thread and not on the event loop."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]
    ) -> None:
        self._file = folder / "tokenizer.json"
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)
        self._thread = ThreadPoolExecutor(1, "grammar")

    async def build(
        self, field: str, form: OutputFormat, constraint: Constraint | None, tools: ToolUse | None
    ) -> Grammar:
        """The grammar of such an answer. It raises an `ApiError` unless it can be enforced."""

        def build() -> Grammar:
            if not self._end_tokens:
                raise refusal(field, "the model has no token that ends an answer")
            try:
                grammar = Grammar(
                    GrammarBuilder(self._pieces).source(form, constraint, tools), field
                )
            except ValueError as error:
                raise refusal(field, str(error)) from None
            self._matcher(grammar)
            return grammar

        return await asyncio.wrap_future(self._thread.submit(build))

    async def matcher(self, grammar: Grammar) -> GrammarMatcher:
        """A matcher at the grammar's start. Other requests share it, so advance only copies."""
        return await asyncio.wrap_future(self._thread.submit(self._matcher, grammar))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _matcher(self, grammar: Grammar) -> GrammarMatcher:
        try:
            matcher = GrammarMatcher(self._compile(grammar.source), grammar.field)
        except ValueError as error:
            raise refusal(grammar.field, str(error)) from None
        if failure := matcher.failure:
            raise failure
        return matcher

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        size = max(self._vocabulary, self._tokenizer.size)
        return LLTokenizer(self._file.read_text(encoding="utf-8"), size, self._end_tokens)

    def _compile_anew(self, lark: str) -> LLMatcher:
        source = LLMatcher.grammar_from_lark(lark)
        if not vetting.is_safe(source, self._tokens.vocab_size):
            raise ValueError("it is too large or too deep to compile")
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Only this reveals a grammar that nothing matches.
        return matcher

    @functools.cached_property
    def _special(self) -> tuple[re.Pattern[str], dict[str, int]]:
        """A pattern that finds the special tokens in a text, and their ids."""
        added = self._tokenizer.added_tokens().items()
        ids = {text: token for text, token in added if self._tokens.is_special_token(token)}
        longest_first = sorted(ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"), ids

    def _pieces(self, text: str) -> list[str | int]:
        pattern, ids = self._special
        return [ids.get(piece, piece) for piece in pattern.split(text) if piece]
