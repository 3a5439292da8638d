"""Decodes tokens that arrive one at a time."""

from collections.abc import Container, Sequence

from baton.shared.text.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes a short window of the latest tokens, because a token's text can depend on
    the token before it."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._window = list(prompt[-4:])
        if self._decode(self._window).endswith(_INCOMPLETE):
            self._window = []
        self._context = len(self._window)  # how many of the window's tokens are fully returned
        self._sent = len(self._decode(self._window))  # how many of its characters are

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token not in self._skipped])

    def push(self, token: int) -> str:
        """The text that this token completes. Half a character waits for its other half."""
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._sent :]
        self._sent += len(new)
        if new and self._sent == len(text):
            del self._window[: self._context]
            self._context, self._sent = len(self._window), len(self._decode(self._window))
        return new

    def flush(self) -> str:
        """The text that is still held back, for the end of an answer."""
        return self._decode(self._window)[self._sent :]
