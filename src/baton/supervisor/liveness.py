"""Finds out whether a child's event loop still turns, without ever waiting for it."""

import contextlib
import socket
from typing import Any

import psutil

_REQUEST = b"GET /live HTTP/1.1\r\nHost: baton\r\n\r\n"
_CHECKS_BETWEEN_REQUESTS = 5


class LivenessProbe:
    """Asks one process for /live over one connection, which stays open so that a process with no
    descriptors left can still answer. Any answer will do: a worker that has failed ends itself."""

    def __init__(self, pid: int, family: socket.AddressFamily, address: Any) -> None:
        self.missed = 0  # checks in a row at which the process showed no sign of life
        self._pid = pid
        self._family = family
        self._address = address
        self._connection: socket.socket | None = None
        self._has_answered = False
        self._asked = False
        self._checks_since_answer = 0

    def check(self) -> None:
        """A process that has never answered is still loading, which may take any time. So it
        misses a check only if a signal has stopped it."""
        self._checks_since_answer += 1
        if self._checks_since_answer >= _CHECKS_BETWEEN_REQUESTS:
            self._listen()
        silent = self._has_answered and self._checks_since_answer > _CHECKS_BETWEEN_REQUESTS
        self.missed = self.missed + 1 if silent or self._is_stopped() else 0

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _listen(self) -> None:
        """Takes the next step of the exchange, as far as that is possible without waiting."""
        if self._connection is None:
            self._connection, self._asked = socket.socket(self._family), False
            self._connection.setblocking(False)
            self._connection.connect_ex(self._address)
        try:
            if not self._asked:
                self._connection.send(_REQUEST)
                self._asked = True
            elif self._connection.recv(1 << 16):
                self._asked, self._has_answered, self._checks_since_answer = False, True, 0
            else:
                self.close()
        except BlockingIOError:
            pass
        except OSError:
            self.close()

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False
