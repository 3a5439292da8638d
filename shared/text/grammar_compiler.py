"""Writes and compiles grammars for one model's vocabulary, with llguidance."""

import asyncio
import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import TypeVar

import msgspec
from llguidance import LLMatcher, LLTokenizer

from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.messages import Function
from baton.shared.protocol.task import Grammar, OutputFormat
from baton.shared.text import vetting
from baton.shared.text.grammar_matcher import GrammarMatcher, refusal
from baton.shared.text.reasoning import ALL_TAGS
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS
from baton.shared.text.work_thread import WorkThread

MAX_REGEX = 64 << 10  # characters
MAX_SCHEMA_BYTES = 2 << 20  # of a request's schemas and choices together, as JSON
_CACHED_GRAMMARS = 32
_AT_ONCE = 4  # the most grammars that are being compiled

_MARKERS = ALL_TAGS + "".join(each.markers for each in TOOL_FORMATS.values())

T = TypeVar("T")
_Compiled = tuple[Grammar, LLMatcher]  # with a matcher at its start


class GrammarCompiler:
    """Compiles grammars, and caches the latest. A cached one is returned at once, whatever else is
    being compiled. A new one takes a process and a thread, and the work on it stops when the last
    request that wants it has left."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)
        # These three are keyed by a subject: the JSON of a `vetting.Wanted` or of a source.
        self._cache: OrderedDict[bytes, _Compiled] = OrderedDict()
        self._compiling: dict[bytes, asyncio.Task[_Compiled]] = {}
        self._waiting: Counter[bytes] = Counter()
        self._places = asyncio.Semaphore(_AT_ONCE)
        self._loader = WorkThread("vocabulary")

    async def build(
        self, field: str, form: OutputFormat, constraint: Constraint | None, tools: ToolUse | None
    ) -> Grammar:
        """The grammar of such an answer. It raises an `ApiError` unless it can be enforced."""
        if constraint and len(constraint.regex or "") > MAX_REGEX:
            raise refusal(field, f"a regex may have {MAX_REGEX:,} characters at most")
        if tools:  # Descriptions do not matter.
            bare = (Function(f.name, None, f.parameters, f.strict) for f in tools.functions)
            tools = ToolUse(tuple(bare), tools.required, tools.parallel)
        subject = msgspec.json.encode(vetting.Wanted(form, constraint, tools))
        if len(subject) > MAX_SCHEMA_BYTES:
            raise refusal(
                field, f"schemas and choices may take {MAX_SCHEMA_BYTES >> 20} MiB at most"
            )
        grammar, _ = await self._compiled(subject, field)
        return msgspec.structs.replace(grammar, field=field)

    async def matcher(self, grammar: Grammar) -> GrammarMatcher:
        """A matcher at the grammar's start, for one request."""
        _, start = await self._compiled(msgspec.json.encode(grammar.source), grammar.field)
        return GrammarMatcher(start, grammar.field)

    async def load(self) -> None:
        """Has llguidance read the vocabulary now and not at the first grammar. That holds the GIL
        for some tenths of a second, which would stall a server's streams."""
        if self._end_tokens:
            await _on(self._loader, lambda: self._model)

    def close(self) -> None:
        self._cache.clear()

    async def _compiled(self, subject: bytes, field: str) -> _Compiled:
        if found := self._cache.get(subject):
            self._remember(subject, found)
            return found
        if subject not in self._compiling:
            self._compiling[subject] = asyncio.create_task(self._compile(subject))
        self._waiting[subject] += 1
        try:
            return await asyncio.shield(self._compiling[subject])
        except ValueError as error:
            raise refusal(field, str(error)) from None
        finally:
            self._waiting[subject] -= 1
            if not self._waiting[subject]:
                del self._waiting[subject]
                self._compiling.pop(subject).cancel()

    async def _compile(self, subject: bytes) -> _Compiled:
        if not self._end_tokens:
            raise ValueError("the model has no token that ends an answer")
        tokens, special = await _on(self._loader, lambda: self._model)
        async with self._places:
            grammar = await vetting.vetted(subject, tokens.vocab_size, special)
            start = await _on(
                WorkThread("grammar"), lambda: vetting.compiled(grammar.source, tokens)
            )
        self._remember(subject, (grammar, start))
        return grammar, start

    def _remember(self, subject: bytes, found: _Compiled) -> None:
        """A grammar is kept under its source too, which is how a task asks for it."""
        for key in (subject, msgspec.json.encode(found[0].source)):
            self._cache[key] = found
            self._cache.move_to_end(key)
        while len(self._cache) > 2 * _CACHED_GRAMMARS:
            self._cache.popitem(last=False)

    @functools.cached_property
    def _model(self) -> tuple[LLTokenizer, dict[str, int]]:
        """llguidance's view of the vocabulary, and the ids of the special tokens in markers."""
        size = max(self._vocabulary, self._tokenizer.size)
        tokens = LLTokenizer(self._tokenizer.to_json(), size, self._end_tokens)
        added = self._tokenizer.added_tokens().items()
        return tokens, {
            text: t for text, t in added if text in _MARKERS and tokens.is_special_token(t)
        }


async def _on(thread: WorkThread, work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(thread.submit(work))
