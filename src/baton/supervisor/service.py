"""One of the servers of `baton up`, whose process is replaced whenever it dies or hangs."""

import logging
import socket
import time
from collections.abc import Mapping, Sequence

from baton.shared.cores import ClaimTable
from baton.shared.errors import SetupError
from baton.shared.http.server import listen
from baton.supervisor import child
from baton.supervisor.liveness import LivenessProbe

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# Seconds before a dead process is restarted. The first wait is long enough for the router to notice
# a worker's death. The wait doubles with each death, and resets after a run of LAST_BACK_OFF.
FIRST_BACK_OFF, LAST_BACK_OFF = 1, 30
# A worker loses its claim on the cores after so many missed checks. It claims them again with its
# next step, so being wrong about it costs little.
_CHECKS_TO_KEEP_CORES = 3


class Service:
    """Every process of a service has the same port, so nobody need be told of a restart."""

    def __init__(
        self,
        name: str,
        words: Sequence[str],
        listener: socket.socket,
        environment: Mapping[str, str],
        hang_timeout: float,
        cores: child.CoreSlot | None = None,
        holds_port: bool = False,
        state: int | None = None,
        plain_listener: socket.socket | None = None,
    ) -> None:
        """With `holds_port`, connections queue while there is no process. Otherwise they are
        refused, which is how the router learns at once that a worker has died. Each process
        inherits the file `state`, and is probed on `plain_listener` if there is one."""
        self.name = name
        self.port: int = listener.getsockname()[1]
        self._words = words
        self._hang_timeout = hang_timeout
        self._cores = cores
        self._state = state
        self._claims = ClaimTable(cores.file) if cores else None
        self._listener = listener.dup() if holds_port else None
        self._environment = environment
        self._plain_listener = plain_listener
        self._back_off = 0
        self._hung = False
        self._start(listener)

    @property
    def exit_reason(self) -> str | None:
        if (code := self.process.poll()) is None:
            return None
        how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        if self._hung:
            how = f"showed no sign of life for {self._hang_timeout:g} s and was killed"
        return f"The {self.name} process {how}"

    def end_if_hung(self) -> None:
        """Call this every POLL_SECONDS. Silence is counted in these calls and not by the clock, so
        that suspending the whole launch kills nothing."""
        if self._hung or self.exit_reason:
            return
        self._probe.check()
        if self._probe.missed >= _CHECKS_TO_KEEP_CORES:
            self._drop_claim()
        if self._probe.missed * POLL_SECONDS >= self._hang_timeout:
            self._hung = True
            self.process.kill_tree()

    def restart_if_dead(self) -> None:
        if not self._restart_at and self.exit_reason:
            message = self.process.error_message()
            self.process.stop()
            self._probe.close()
            self._drop_claim()
            if time.monotonic() - self._started >= LAST_BACK_OFF:
                self._back_off = 0
            self._postpone(f"{self.exit_reason}. {message}".strip())
        elif self._restart_at and time.monotonic() >= self._restart_at:
            try:
                held = self._listener
                self._start(held.dup() if held else listen("127.0.0.1", self.port))
            except (SetupError, OSError) as error:
                self._postpone(f"The {self.name} process cannot start: {error}")

    def _start(self, listener: socket.socket) -> None:
        probed = self._plain_listener or listener
        family, address = probed.family, probed.getsockname()
        self.process = child.Process(
            self.name,
            self._words,
            listener,
            self._environment,
            self._cores,
            state=self._state,
            plain_listener=self._plain_listener,
        )
        self._probe = LivenessProbe(self.process.pid, family, address)
        self._started, self._restart_at, self._hung = time.monotonic(), 0.0, False

    def _drop_claim(self) -> None:
        if self._claims and self._cores:
            self._claims.clear(self._cores.number)

    def _postpone(self, why: str) -> None:
        self._back_off = min(2 * self._back_off or FIRST_BACK_OFF, LAST_BACK_OFF)
        self._restart_at = time.monotonic() + self._back_off
        log.warning("%s It restarts in %d s.", why, self._back_off)
