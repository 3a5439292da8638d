"""How a server's process takes SIGINT and SIGTERM, from its start to its exit."""

import asyncio
import contextlib
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

_NUMBERS = signal.SIGINT, signal.SIGTERM
_deferred: list[int] = []


def _handle_with(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in _NUMBERS:
        signal.signal(number, handler)


def interrupt_start_up() -> None:
    """Makes either signal raise KeyboardInterrupt. It may land inside an import or a constructor,
    and the errors of what it leaves half made would only mislead, so they are not printed."""

    def interrupt(*signal_and_frame: object) -> NoReturn:
        sys.excepthook = lambda *error: None
        sys.unraisablehook = lambda error: None
        warnings.simplefilter("ignore")
        raise KeyboardInterrupt

    _handle_with(interrupt)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Keeps signals for `queue`, while the event loop and the server are set up. After the block
    the server has stopped, and a further signal ends the process at once."""
    _handle_with(lambda number, frame: _deferred.append(number))
    try:
        yield
    finally:
        _handle_with(signal.SIG_DFL)


def queue() -> asyncio.Queue[int]:
    """Returns a queue that gets the signals from now on, after those that were deferred."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in _NUMBERS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    while _deferred:
        signals.put_nowait(_deferred.pop(0))
    return signals
