"""The event loop of a server, whose turns stay short however many sockets are ready at once."""

import asyncio
import selectors
from collections.abc import Coroutine
from typing import Any

from baton.shared.http import stop_signals

SOCKETS_A_TURN = 192


class RotatingSelector(selectors.DefaultSelector):
    """Reports some of the ready sockets, and next time those that follow them. A socket that is
    left out stays ready, so nothing is lost."""

    _last = -1  # the descriptor at which the last report was cut

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(timeout)
        if len(ready) > SOCKETS_A_TURN:
            ready.sort(key=lambda event: event[0].fd)
            passed = sum(key.fd <= self._last for key, _ in ready)
            ready = (ready[passed:] + ready[:passed])[:SOCKETS_A_TURN]
            self._last = ready[-1][0].fd
        return ready


def run(server: Coroutine[Any, Any, None]) -> None:
    """Takes the place of `asyncio.run`."""
    runner = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(RotatingSelector()))
    with stop_signals.deferring(), runner:
        runner.run(server)
