"""Logs what goes wrong in a server, without quoting a request and without flooding the log."""

import logging
import math
import sys
import time
import traceback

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


def log_failure(error: BaseException) -> None:
    """Logs where an unexpected error arose."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = f": {error}" if isinstance(error, _QUOTING_NOTHING) else ""
    kind = type(error).__name__
    log.error("A request failed\nTraceback (most recent call last):\n%s%s%s", frames, kind, message)


def protocol_logger() -> logging.Logger:
    """The logger for aiohttp, whose own records quote the bytes that it could not parse."""
    malformed = RareWarning()

    def reword(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else sys.exception()
        if isinstance(error, HttpProcessingError | RequestPayloadError):
            malformed("A client sent malformed HTTP, and was refused.")
        elif error:
            log_failure(error)
        return False

    logger = logging.Logger(__name__, logging.WARNING)
    logger.addFilter(reword)
    return logger
