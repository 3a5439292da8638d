"""Turns one answer's tokens into text as they arrive, and decides when the answer ends."""

from baton.shared.protocol.events import FinishReason, NewToken
from baton.shared.protocol.sampling import Sampled
from baton.shared.protocol.task import Task
from baton.shared.text import stops
from baton.shared.text.detokenizer import Detokenizer
from baton.shared.text.grammar_matcher import GrammarMatcher
from baton.shared.text.parser import OutputParser
from baton.shared.text.thinking_budget import ThinkingBudget
from baton.shared.text.tokenizer import Tokenizer

_PROMPT_OPENING = 16  # tokens; a longer prompt counts as text even if all of them are left out


class OutputProcessor:
    """All the state of one choice's text. It depends on the task and the tokens alone, so pushing
    the same tokens again restores it, down to half a character or half a tool call."""

    def __init__(
        self, task: Task, choice: int, tokenizer: Tokenizer, grammar: GrammarMatcher | None
    ) -> None:
        options, prompt = task.text, task.prompts[choice // task.samples].tokens
        self.grammar = grammar and grammar.copy()
        self.budget: ThinkingBudget | None = None
        if options.thinking_budget is not None:
            self.budget = ThinkingBudget(options.thinking_budget, options.format, tokenizer)
        self._choice = choice
        self._sampling = task.sampling
        self._options = options
        self._special = tokenizer.special if options.skip_special_tokens else frozenset()
        opens_text = len(prompt) <= _PROMPT_OPENING and all(map(self._is_left_out, prompt))
        self._detokenizer = Detokenizer(tokenizer, opens_text)
        patterns, self._marks = stops.prepare(options.stop, tokenizer)
        self._stops = stops.AnswerStops(options, patterns) if patterns else None
        self._parser = OutputParser(options.format, task.grammar.functions if task.grammar else {})
        self._generated = 0

    def push(self, sampled: Sampled) -> NewToken:
        token, sampling = sampled.token, self._sampling
        self._generated += 1
        is_stop = sampling.is_ending(token)
        last = is_stop or self._generated >= sampling.max_tokens
        if self.grammar and not last:
            self.grammar.push(token)
        if self.budget:
            self.budget.push(token)
        text, offset = self._decode(token, is_stop, last)
        stop: int | str | None = None
        if self._stops:
            text, stop = self._stops.push(text, last, self._generated > sampling.min_tokens)
        if stop is None and token in sampling.stop_tokens:
            stop = token
        finish: FinishReason | None = None
        if last or stop is not None:
            finish = "stop" if is_stop or stop is not None else "length"
        parts = self._parser.push(text, last=finish is not None)
        return NewToken(
            self._choice, token, sampled.logprobs, text, parts, finish, stop, offset=offset
        )

    def _is_left_out(self, token: int) -> bool:
        return token in self._special and token not in self._options.kept_tokens

    def _decode(self, token: int, is_stop: bool, last: bool) -> tuple[str, int]:
        """Returns the token's text, or its mark if it has one in place of text, and its offset."""
        detokenizer = self._detokenizer
        if self._is_left_out(token) or (is_stop and not self._options.include_stop):
            text = detokenizer.flush() if last else ""
            return text + ("" if is_stop else self._marks.get(token, "")), detokenizer.length
        text, offset = detokenizer.push(token)
        return text + (detokenizer.flush() if last else ""), offset
