"""The line that a server logs when a request ends, and the request's id, which is in every line
that any process logs about it."""

import logging
import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

HEADER = "X-Request-Id"
LOGGED_LENGTH = 128
GONE = 499  # the status of a request whose client has left

log = logging.getLogger("baton.requests")


@dataclass
class Record:
    """What is known of one request. Its handler fills it in, and never with a client's text."""

    began: float = field(default_factory=time.monotonic)
    first_token: float | None = None  # on the same clock
    facts: dict[str, object] = field(default_factory=dict)
    failure: int | None = None  # the status of an error that came after the reply's own status
    quiet: bool = False  # whether a success goes unlogged
    ends_by_closing: bool = False  # whether the caller's leaving is a success

    def note_error(self, status: int, param: str | None) -> None:
        """An error's message may quote a prompt, so only the field's name is kept."""
        self.failure = status
        if param and re.fullmatch(r"[a-z_]{1,40}", param):
            self.facts["param"] = param

    def write(self, method: str, path: str, status: int) -> None:
        facts, seconds = dict(self.facts), time.monotonic() - self.began
        if self.first_token:
            facts["first_token_seconds"] = self.first_token - self.began
        facts["seconds"] = seconds
        facts = {k: round(v, 3) if isinstance(v, float) else v for k, v in facts.items()}
        outcome = {GONE: "disconnected"}.get(status) or _OUTCOMES.get(status // 100, "ok")
        fields = {"method": method, "path": path, "status": status, "outcome": outcome} | facts
        details = " ".join(f"{name}={value}" for name, value in facts.items())
        log.info("%s %s %d %s %s", method, path, status, outcome, details, extra={"fields": fields})


_OUTCOMES = {4: "refused", 5: "failed"}
_record: ContextVar[Record] = ContextVar("request_record")
_current: ContextVar[str] = ContextVar("request_id", default="")


def begin(given: str) -> Record:
    """Takes the client's id if it is plain text, or else makes one up. Nothing is looked up by
    the id, so two requests may share one."""
    _current.set(
        given if given and given.isascii() and given.isprintable() else secrets.token_hex(8)
    )
    _record.set(new := Record())
    return new


def record() -> Record:
    """Returns the current request's record."""
    return _record.get(None) or Record()


def current() -> str:
    return _current.get()[:LOGGED_LENGTH]


def header() -> dict[str, str]:
    return {HEADER: _current.get()} if _current.get() else {}


def add_id(record: logging.LogRecord) -> bool:
    """A logging filter that provides %(request)s."""
    record.request = f"[{current()}] " if current() else ""
    return True
