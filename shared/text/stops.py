"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that ends it, if any. Text
        that may be the beginning of a stop string is held back."""
        text, self._held = self._held + text, ""
        found = [(text.find(stop), len(stop), stop) for stop in self._stops if stop in text]
        if found and may_stop:
            start, length, stop = min(found)
            return text[: start + length if self._include_stop else start], stop
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start], None
        return text, None

    def flush(self) -> str:
        return self._held
