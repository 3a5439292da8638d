"""Keeps prompts away from a prefill worker that answers health checks but fails hand-offs."""

from time import monotonic

FIRST_SECONDS, LAST_SECONDS = 1, 30


class Penalty:
    """A failed hand-off sets a worker aside for a while, which doubles with each further failure.
    After that while it is on probation, until a hand-off succeeds."""

    def __init__(self) -> None:
        self.cause = ""  # of the last failure, and empty once a hand-off has succeeded
        self._seconds = 0
        self._until = 0.0

    @property
    def in_force(self) -> bool:
        return bool(self.cause) and monotonic() < self._until

    def impose(self, cause: str) -> None:
        """Failures that come while it is in force began before it, so they do not lengthen it."""
        if not self.in_force:
            self._seconds = min(2 * self._seconds or FIRST_SECONDS, LAST_SECONDS)
            self._until = monotonic() + self._seconds
        self.cause = cause

    def lift(self) -> None:
        self.cause, self._seconds = "", 0
