"""Finds stop strings in text that arrives in pieces."""

import bisect
import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from baton.shared.protocol.task import TextOptions
from baton.shared.text.harmony import is_harmony
from baton.shared.text.thought import HarmonySplitter, ThoughtSplitter
from baton.shared.text.tokenizer import Tokenizer

# A special token that the answer's text leaves out is searched for as one of these characters.
# They are surrogates, so no text holds them.
_MARKS = range(0xD800, 0xE000)
_MARK = re.compile("[\ud800-\udfff]")


class Stops(NamedTuple):
    """A request's stop strings, made ready for searching."""

    patterns: Mapping[str, str]  # each text to search for, and the stop string that it stands for
    marks: Mapping[int, str]  # for each special token that a stop string spells out


@functools.lru_cache(16)  # All the choices of a request share the result.
def prepare(stops: tuple[str, ...], tokenizer: Tokenizer) -> Stops:
    """A stop string that spells out a special token matches that token even where it is left out of
    the text. One that is only a part of its spelling, such as "end", does not."""
    patterns, joined = {stop: stop for stop in stops}, "\0".join(stops)
    added = tokenizer.added_tokens() if stops else {}
    spelled = [text for text in added if added[text] in tokenizer.special and text in joined]
    marks = dict(zip(sorted(spelled, key=len, reverse=True), map(chr, _MARKS), strict=False))
    if marks:
        special = re.compile("|".join(map(re.escape, marks)))
        patterns |= {special.sub(lambda found: marks[found[0]], stop): stop for stop in stops}
    return Stops(patterns, {added[text]: mark for text, mark in marks.items()})


class StopMatcher:
    def __init__(self, patterns: Mapping[str, str], include_stop: bool) -> None:
        self._patterns = patterns
        self._in_order = sorted(patterns)
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that ends it, if any. Text
        that may be the beginning of a stop string is held back. Marks are removed."""
        if not text:
            return "", None
        old, text, self._held = len(self._held), self._held + text, ""
        # A stop string must end in the new text. One that ended earlier was passed over then.
        starts = ((text.find(each, max(0, old - len(each) + 1)), each) for each in self._patterns)
        if may_stop and (found := [(at, len(each), each) for at, each in starts if at >= 0]):
            start, _, pattern = min(found)
            stop = self._patterns[pattern]
            return _MARK.sub("", text[:start]) + (stop if self._include_stop else ""), stop
        in_order, last = self._in_order, len(self._in_order) - 1
        for start in range(len(text) if in_order else 0):
            ending = text[start:]
            # If any pattern begins with it, then the first that sorts after it does.
            if in_order[bisect.bisect_left(in_order, ending, hi=last)].startswith(ending):
                text, self._held = text[:start], ending
                break
        return _MARK.sub("", text), None

    def flush(self) -> str:
        """Returns the text that is held back, and forgets it."""
        text, self._held = self._held, ""
        return _MARK.sub("", text)


class AnswerStops:
    """Stop strings apply after the reasoning. Within it, only those apply that hold its ending."""

    def __init__(self, options: TextOptions, patterns: Mapping[str, str]) -> None:
        form = options.format
        self._splitter = HarmonySplitter(form) if is_harmony(form) else ThoughtSplitter(form)
        include, endings = options.include_stop, self._splitter.endings
        at_ending = {
            pattern: stop
            for pattern, stop in patterns.items()
            if any(ending in pattern for ending in endings)
        }
        self._in_thought = StopMatcher(at_ending, include)
        self._in_answer = StopMatcher(patterns, include)
        self._current = self._in_thought  # Only this one may be holding text back.

    def push(self, text: str, last: bool, may_stop: bool) -> tuple[str, str | None]:
        sent, matchers = "", itertools.cycle((self._in_thought, self._in_answer))
        for run, matcher in zip(self._splitter.split(text, last), matchers, strict=False):
            if run and matcher is not self._current:
                sent += self._current.flush()
                self._current = matcher
            safe, stop = matcher.push(run, may_stop)
            sent += safe
            if stop is not None:
                return sent, stop
        return sent + (self._current.flush() if last else ""), None
