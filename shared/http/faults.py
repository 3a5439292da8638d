"""Logs what goes wrong in a server, without quoting a request and without flooding the log."""

import asyncio
import logging
import math
import time
import traceback
from typing import Any

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

REPEAT_SECONDS = 60
# Python or the system words these errors. Any other one's message may quote a key or a prompt.
_QUOTING_NOTHING = AttributeError, ImportError, MemoryError, NameError, OSError, TypeError

log = logging.getLogger(__name__)


class RareWarning:
    """A warning that is logged at most once a minute, however often its cause occurs."""

    def __init__(self) -> None:
        self._logged = -math.inf

    def __call__(self, message: str) -> None:
        if (now := time.monotonic()) - self._logged >= REPEAT_SECONDS:
            self._logged = now
            log.warning("%s (This is logged at most once in %d s.)", message, REPEAT_SECONDS)


def log_failure(error: BaseException, what: str = "A request failed") -> None:
    """Logs where an unexpected error arose."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = f": {error}" if isinstance(error, _QUOTING_NOTHING) else ""
    kind = type(error).__name__
    log.error("%s\nTraceback (most recent call last):\n%s%s%s", what, frames, kind, message)


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees the frames that a handled error and its causes have passed through. They hold the whole
    request, and often the error too, and such a cycle lasts until a full garbage collection."""
    while error:
        cause = error.__cause__ or error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error = cause


class Faults:
    """Takes over the reports of aiohttp and asyncio, which would quote the bytes at fault."""

    def __init__(self) -> None:
        self._malformed = RareWarning()
        self.logger = logging.Logger(__name__, logging.WARNING)  # for aiohttp
        self.logger.addFilter(self._take_record)

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if error := context.get("exception"):
            self._report(error)
        else:
            log.error("%s", context["message"])

    def _take_record(self, record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]):
            self._report(error)
        return False

    def _report(self, error: BaseException) -> None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        ours = any(frame.f_globals.get("__name__", "").startswith("baton.") for frame in frames)
        unparsed = isinstance(error, HttpProcessingError | RequestPayloadError)
        if unparsed or (isinstance(error, ValueError) and not ours):
            self._malformed("A client sent malformed HTTP, and was refused.")
        else:
            log_failure(error, "The server met an error")
