"""The processes of `baton up`."""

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
# The first is long enough for the router to notice. A life of the last one's length resets it.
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
        self._environment = {API_KEY_VARIABLE: key}  # Unlike a flag, `ps` does not show it.
        self._back_off = 0
        self._start(listener)

    def _start(self, listener: socket.socket) -> None:
        self.process = child.Process(
            self.name, self._words, listener, self._environment, self._cores
        )
        self._started, self._due = time.monotonic(), 0.0

    @property
    def ending(self) -> str | None:
        if (code := self.process.poll()) is None:
            return None
        how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"The {self.name} process {how}"

    def keep_alive(self) -> None:
        """It comes back on its old port, so the router needs no news."""
        if not self._due and self.ending:
            complaint = self.process.complaint()
            self.process.stop()
            if self._cores:
                ClaimTable(self._cores.file).clear(self._cores.place)
            if time.monotonic() - self._started >= LAST_BACK_OFF:
                self._back_off = 0
            self._postpone(f"{self.ending}. {complaint}".strip())
        elif self._due and time.monotonic() >= self._due:
            try:
                self._start(listen("127.0.0.1", self.port))
            except (SetupError, OSError) as error:
                self._postpone(f"The {self.name} process cannot start: {error}")

    def _postpone(self, why: str) -> None:
        self._back_off = min(2 * self._back_off or FIRST_BACK_OFF, LAST_BACK_OFF)
        self._due = time.monotonic() + self._back_off
        log.warning("%s It restarts in %d s.", why, self._back_off)


class Supervisor:
    """A context manager: on any exit, no child is left. SIGTERM lets requests finish first."""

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
        return kind is KeyboardInterrupt  # That is how a server is meant to end.

    def share_cores(self, workers: int, decode_share: float | None) -> None:
        """Among the workers that are started from now on."""
        with tempfile.TemporaryFile() as board:
            board.truncate(workers * ENTRY_BYTES)
            file = os.dup(board.fileno())
        self._places = (child.BoardPlace(file, place, decode_share) for place in range(workers))

    def start_workers(self, role: str, count: int, words: Sequence[str]) -> list[int]:
        """Their ports."""
        for name in [role] if count == 1 else [f"{role}{number}" for number in range(count)]:
            listener, cores = listen("127.0.0.1", 0), next(self._places, None)
            self._workers.append(_Child(name, words, listener, self._api_key, cores))
        return [worker.port for worker in self._workers[-count:]]

    def start_router(self, words: Sequence[str], listener: socket.socket) -> None:
        self._router = _Child("router", words, listener, self._api_key)

    def wait_until_ready(self, url: str) -> None:
        while not self._all_healthy(url):
            for each in self._children:
                if each.ending:
                    raise SetupError(each.process.complaint() or f"{each.ending} during start-up.")
            time.sleep(POLL_SECONDS)

    def supervise(self) -> None:
        """Until the router ends."""
        assert self._router is not None
        signal.signal(signal.SIGTERM, self._drain)
        while not self._router.ending:
            for worker in self._workers:
                worker.keep_alive()
            time.sleep(POLL_SECONDS)
        if not self._draining:
            raise SetupError(f"{self._router.ending}.")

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
