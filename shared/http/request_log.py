"""Gives a request one id, which is in every line that any process logs about it."""

import logging
import secrets
from contextvars import ContextVar

HEADER = "X-Request-Id"
LOGGED_LENGTH = 128

log = logging.getLogger("baton.requests")
_current: ContextVar[str] = ContextVar("request_id", default="")


def begin(given: str) -> None:
    """Takes the client's id if it is plain text, or else makes one up. Nothing is looked up by
    the id, so two requests may share one."""
    _current.set(
        given if given and given.isascii() and given.isprintable() else secrets.token_hex(8)
    )


def current() -> str:
    return _current.get()[:LOGGED_LENGTH]


def header() -> dict[str, str]:
    return {HEADER: _current.get()} if _current.get() else {}


def add_id(record: logging.LogRecord) -> bool:
    """A logging filter that provides %(request)s."""
    record.request = f"[{current()}] " if current() else ""
    return True
