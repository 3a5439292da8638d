"""The processes of `baton up`."""

import contextlib
import json
import logging
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass

from baton.cli import child
from baton.cli.server_flags import API_KEY_VARIABLE
from baton.shared.errors import SetupError
from baton.shared.server.http import listen

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
STOP_SECONDS = 3


@dataclass(frozen=True)
class _Child:
    name: str
    role: str
    process: "subprocess.Popen[bytes]"

    @property
    def ending(self) -> str:
        code = self.process.returncode
        how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"The {self.name} process {how}"


class Launcher:
    """A context manager: on any exit, no child is left."""

    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key or ""  # It goes by the environment, which `ps` does not show.
        self._children: list[_Child] = []

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> bool:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        for running in self._children:
            running.process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        for running in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                running.process.wait(max(0, deadline - time.monotonic()))
            running.process.kill()
            running.process.wait()
        return kind is KeyboardInterrupt  # That is how a server is meant to end.

    def start_workers(
        self, role: str, count: int, words: Sequence[str]
    ) -> tuple[list[int], list[int]]:
        """Their ports and their process ids."""
        listeners = [listen("127.0.0.1", 0) for _ in range(count)]
        ports = [listener.getsockname()[1] for listener in listeners]
        names = [role] if count == 1 else [f"{role}{number}" for number in range(count)]
        pairs = zip(names, listeners, strict=True)
        return ports, [self._start(name, role, words, listener) for name, listener in pairs]

    def start_router(self, words: Sequence[str], listener: socket.socket) -> None:
        self._start("router", "router", words, listener)

    def _start(self, name: str, role: str, words: Sequence[str], listener: socket.socket) -> int:
        process = child.spawn(name, words, listener, {API_KEY_VARIABLE: self._api_key})
        self._children.append(_Child(name, role, process))
        return process.pid

    def wait_until_ready(self, url: str) -> None:
        while not self._all_healthy(url):
            for ended in self._reap():
                raise SetupError(f"{ended.ending} during start-up.")
            time.sleep(POLL_SECONDS)

    def supervise(self) -> None:
        """Returns only by an error: decode serves alone without prefill, but not the reverse."""
        while True:
            time.sleep(POLL_SECONDS)
            for ended in self._reap():
                if not {"router", "decode"} <= {running.role for running in self._children}:
                    raise SetupError(f"{ended.ending}.")
                log.warning("%s. The others go on.", ended.ending)

    def _reap(self) -> list[_Child]:
        ended = [each for each in self._children if each.process.poll() is not None]
        self._children = [each for each in self._children if each not in ended]
        return ended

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
