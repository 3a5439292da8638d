"""The supervisor of `baton up`, which starts the router and the workers and restarts workers."""

import json
import logging
import os
import signal
import socket
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence

from baton.shared.cores import ENTRY_BYTES, ClaimTable
from baton.shared.errors import SetupError
from baton.shared.http.server import API_KEY_VARIABLE, listen
from baton.supervisor import child

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
STOP_SECONDS = 3
# Seconds before a dead worker is restarted. The first wait is long enough for the router to notice
# the death. The wait doubles with each death, and resets once a worker has run for LAST_BACK_OFF.
FIRST_BACK_OFF, LAST_BACK_OFF = 1, 30


class _Child:
    def __init__(
        self,
        name: str,
        words: Sequence[str],
        listener: socket.socket,
        key: str,
        cores: child.BoardPlace | None = None,
    ) -> None:
        self.name = name
        self.port: int = listener.getsockname()[1]
        self._words = words
        self._cores = cores
        self._environment = {API_KEY_VARIABLE: key}  # `ps` would show a key given as a flag.
        self._back_off = 0
        self._start(listener)

    def _start(self, listener: socket.socket) -> None:
        self.process = child.Process(
            self.name, self._words, listener, self._environment, self._cores
        )
        self._started, self._restart_at = time.monotonic(), 0.0

    @property
    def exit_reason(self) -> str | None:
        if (code := self.process.poll()) is None:
            return None
        how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"The {self.name} process {how}"

    def keep_alive(self) -> None:
        """Restarts the child if it has died. It keeps its port, so the router need not be told."""
        if not self._restart_at and self.exit_reason:
            message = self.process.error_message()
            self.process.stop()
            if self._cores:
                ClaimTable(self._cores.file).clear(self._cores.place)
            if time.monotonic() - self._started >= LAST_BACK_OFF:
                self._back_off = 0
            self._postpone(f"{self.exit_reason}. {message}".strip())
        elif self._restart_at and time.monotonic() >= self._restart_at:
            try:
                self._start(listen("127.0.0.1", self.port))
            except (SetupError, OSError) as error:
                self._postpone(f"The {self.name} process cannot start: {error}")

    def _postpone(self, why: str) -> None:
        self._back_off = min(2 * self._back_off or FIRST_BACK_OFF, LAST_BACK_OFF)
        self._restart_at = time.monotonic() + self._back_off
        log.warning("%s It restarts in %d s.", why, self._back_off)


class Supervisor:
    """Owns the router's and the workers' processes. Leaving its `with` block in any way ends them
    all. After SIGTERM, running requests may finish first."""

    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key or ""
        self._workers: list[_Child] = []
        self._router: _Child | None = None
        self._draining = False
        self._places: Iterator[child.BoardPlace] = iter(())

    @property
    def _children(self) -> list[_Child]:
        return [self._router, *self._workers] if self._router else self._workers

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> bool:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        for running in self._children:
            running.process.stop()
        deadline = time.monotonic() + STOP_SECONDS
        for running in self._children:
            running.process.reap(max(0, deadline - time.monotonic()))
        return kind is KeyboardInterrupt  # Ctrl-C is the normal way to stop a server.

    def share_cores(self, workers: int, decode_share: float | None) -> None:
        """Makes the workers that are started after this call share the machine's cores."""
        with tempfile.TemporaryFile() as board:
            board.truncate(workers * ENTRY_BYTES)
            file = os.dup(board.fileno())
        self._places = (child.BoardPlace(file, place, decode_share) for place in range(workers))

    def start_workers(self, role: str, count: int, words: Sequence[str]) -> list[int]:
        """Starts `count` workers, and returns their ports."""
        for name in [role] if count == 1 else [f"{role}{number}" for number in range(count)]:
            listener, cores = listen("127.0.0.1", 0), next(self._places, None)
            self._workers.append(_Child(name, words, listener, self._api_key, cores))
        return [worker.port for worker in self._workers[-count:]]

    def start_router(self, words: Sequence[str], listener: socket.socket) -> None:
        self._router = _Child("router", words, listener, self._api_key)

    def wait_until_ready(self, url: str) -> None:
        while not self._all_healthy(url):
            for each in self._children:
                if each.exit_reason:
                    raise SetupError(
                        each.process.error_message() or f"{each.exit_reason} during start-up."
                    )
            time.sleep(POLL_SECONDS)

    def supervise(self) -> None:
        """Restarts dead workers until the router exits."""
        assert self._router is not None
        signal.signal(signal.SIGTERM, self._drain)
        while not self._router.exit_reason:
            for worker in self._workers:
                worker.keep_alive()
            time.sleep(POLL_SECONDS)
        if not self._draining:
            raise SetupError(f"{self._router.exit_reason}.")

    def _drain(self, *signal_and_frame: object) -> None:
        assert self._router is not None
        self._draining = True
        self._router.process.terminate()

    def _all_healthy(self, url: str) -> bool:
        headers = {"Authorization": f"Bearer {self._api_key}".strip()}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(
                urllib.request.Request(f"{url}/workers", None, headers), None, 1
            ) as reply:
                return all(worker["healthy"] for worker in json.load(reply))
        except OSError:
            return False
