"""Turns one answer's tokens into text as they arrive, and decides when the answer ends."""

from baton.shared.protocol.events import FinishReason, NewToken
from baton.shared.protocol.sampling import Sampled
from baton.shared.protocol.task import Task
from baton.shared.text.detokenizer import Detokenizer
from baton.shared.text.grammar_matcher import GrammarMatcher
from baton.shared.text.parser import OutputParser
from baton.shared.text.stops import StopMatcher
from baton.shared.text.tokenizer import Tokenizer


class OutputProcessor:
    """All the state of one choice's text. It depends on the task and the tokens alone, so pushing
    the same tokens again restores it, down to half a character or half a tool call."""

    def __init__(
        self, task: Task, choice: int, tokenizer: Tokenizer, grammar: GrammarMatcher | None
    ) -> None:
        options, prompt = task.text, task.prompts[choice // task.samples]
        skipped = tokenizer.special - options.kept_tokens if options.skip_special_tokens else ()
        self.grammar = grammar and grammar.copy()
        self._choice = choice
        self._sampling = task.sampling
        self._include_stop = options.include_stop
        self._detokenizer = Detokenizer(tokenizer, prompt.tokens, skipped)
        self._stops = StopMatcher(options.stop, options.include_stop)
        self._parser = OutputParser(options.format)
        self._generated = 0

    def push(self, sampled: Sampled) -> NewToken:
        token = sampled.token
        self._generated += 1
        text, finish_reason, stop_reason = self._text_and_ending(token)
        parts = self._parser.push(text, last=finish_reason is not None)
        return NewToken(
            self._choice, token, sampled.logprobs, text, parts, finish_reason, stop_reason
        )

    def _text_and_ending(self, token: int) -> tuple[str, FinishReason | None, int | str | None]:
        sampling = self._sampling
        is_stop = token in sampling.stop_tokens or token in sampling.end_tokens
        last = is_stop or self._generated >= sampling.max_tokens
        if self.grammar and not last:
            self.grammar.push(token)
        text = "" if is_stop and not self._include_stop else self._detokenizer.push(token)
        if last:
            text += self._detokenizer.flush()
        text, stop_text = self._stops.push(text, may_stop=self._generated > sampling.min_tokens)
        if stop_text is not None:
            return text, "stop", stop_text
        if not last:
            return text, None, None
        stop_token = token if token in sampling.stop_tokens else None
        return text + self._stops.flush(), "stop" if is_stop else "length", stop_token
