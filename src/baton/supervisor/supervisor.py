"""The supervisor of `baton up`, which starts the router and the workers and keeps them alive."""

import json
import os
import signal
import socket
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPException
from typing import Any

from baton.shared.cores import ENTRY_BYTES
from baton.shared.errors import SetupError
from baton.shared.http.server import API_KEY_VARIABLE, http_url, listen
from baton.supervisor import child
from baton.supervisor.service import POLL_SECONDS, Service

STOP_SECONDS = 3


class Supervisor:
    """Owns the router's and the workers' processes. Leaving its `with` block in any way ends them
    all. After SIGTERM, running requests may finish first."""

    def __init__(self, keys: Mapping[str, str], hang_timeout: float) -> None:
        """`keys` are the environment variables with the servers' keys."""
        self._hang_timeout = hang_timeout
        self._keys = keys
        self._router_url = ""
        self._workers: list[Service] = []
        self._router: Service | None = None
        self._draining = False
        self._slots: Iterator[child.CoreSlot] = iter(())

    @property
    def _children(self) -> list[Service]:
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
        file = _nameless_file(workers * ENTRY_BYTES)
        self._slots = (child.CoreSlot(file, number, decode_share) for number in range(workers))

    def start_workers(self, role: str, count: int, words: Sequence[str]) -> list[int]:
        """Starts `count` workers, and returns their ports."""
        for name in [role] if count == 1 else [f"{role}{number}" for number in range(count)]:
            listener, cores = listen("127.0.0.1", 0), next(self._slots, None)
            self._workers.append(
                Service(name, words, listener, self._keys, self._hang_timeout, cores)
            )
        return [worker.port for worker in self._workers[-count:]]

    def start_router(self, words: Sequence[str], listener: socket.socket, has_tls: bool) -> None:
        """`listener` stays open while the router is replaced, so new clients wait for the next one,
        and no other program can take the port. The supervisor has no certificate, so it reaches a
        router that `has_tls` on a loopback port of its own, as it does the workers."""
        plain = listen("127.0.0.1", 0) if has_tls else None
        self._router_url = http_url(*(plain or listener).getsockname()[:2])
        roster = _nameless_file(1 << 18)  # room for thousands of workers, should the disk fill
        self._router = Service(
            "router",
            words,
            listener,
            self._keys,
            self._hang_timeout,
            holds_port=True,
            state=roster,
            plain_listener=plain,
        )

    def wait_until_ready(self) -> None:
        while not self._all_healthy(self._router_url):
            for each in self._children:
                each.end_if_hung()
                if each.exit_reason:
                    raise SetupError(
                        each.process.error_message() or f"{each.exit_reason} during start-up."
                    )
            time.sleep(POLL_SECONDS)

    def supervise(self) -> None:
        """Replaces every process that dies or hangs, until the router has drained."""
        assert self._router is not None
        signal.signal(signal.SIGTERM, self._drain)
        while not (self._draining and self._router.exit_reason):
            for each in self._children:
                each.end_if_hung()
            for each in self._workers if self._draining else self._children:
                each.restart_if_dead()
            time.sleep(POLL_SECONDS)

    def _drain(self, *signal_and_frame: object) -> None:
        assert self._router is not None
        self._draining = True
        self._router.process.terminate()

    def _all_healthy(self, url: str) -> bool:
        workers = self._ask_router(url)
        for worker in workers:
            if worker["refused"]:
                raise SetupError(
                    f"--require-same-fingerprint refuses a {worker['role']} worker: "
                    f"{worker['problem']}. Compare --prefill-args and --decode-args."
                )
        return bool(workers) and all(worker["healthy"] for worker in workers)

    def _ask_router(self, url: str) -> list[dict[str, Any]]:
        """Returns the router's list of workers, or none if it does not answer yet."""
        token = f"Bearer {self._keys[API_KEY_VARIABLE]}".strip().encode(errors="replace")
        headers = {"Authorization": token.decode("latin-1")}  # which urllib turns back into bytes
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(
                urllib.request.Request(f"{url}/workers", None, headers), None, 1
            ) as reply:
                return list(json.load(reply))
        except (OSError, HTTPException):  # The latter if the router dies within its reply.
            return []


def _nameless_file(size: int) -> int:
    """Its zeros are written. If the disk is full, touching a mapped hole ends the process."""
    try:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(size))
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise SetupError(f"Cannot write a temporary file: {error}. Set TMPDIR.") from None
