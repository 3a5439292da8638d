"""Notices when one of a worker's ranks has ended, failed or stopped answering.

A rank that waits for a lost one, in a kernel or in a collective, would wait for ever. So the leader
and each follower send each other a byte every second, from a thread that does nothing else.
"""

import contextlib
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait

SILENT_SECONDS = 15
_REASON_SECONDS = 3  # How long a failed operation waits to learn whether a rank was lost.
_BEAT = b"\0"


class RankLostError(Exception):
    """Work with other ranks failed because one of them was lost. The message says which and why."""


class Heartbeat:
    """Watches the sockets of `peers`, by rank. `lost` gets the reason for the first loss, and its
    callbacks run on the watching thread."""

    def __init__(self, peers: Mapping[int, socket.socket]) -> None:
        self.lost: Future[str] = Future()
        self.lost.set_running_or_notify_cancel()  # Nobody who waits for it can cancel it.
        self._peers = peers
        self._closing = False
        self._thread = threading.Thread(target=self._watch, name="heartbeat", daemon=True)
        self._thread.start()

    def report_failure(self, reason: str) -> None:
        """Tells the peers why this rank is about to end."""
        self._send(reason.encode(errors="replace"))

    def check(self) -> None:
        """Raises `RankLostError` if a rank has been lost."""
        if self.lost.done():
            raise RankLostError(self.lost.result())

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps work with other ranks. Its errors are mostly the symptom of a lost rank, such as a
        closed socket, and are then replaced by a `RankLostError` with the real reason."""
        self.check()
        try:
            yield
        except (OSError, RuntimeError):
            wait([self.lost], _REASON_SECONDS)
            self.check()
            raise

    def close(self) -> None:
        """Stops watching, so that a peer may go without counting as lost. The peers see this rank
        as ended."""
        self._closing = True
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def _send(self, data: bytes) -> None:
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.send(data, socket.MSG_DONTWAIT)

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            reason = self._wait_for_loss(selector)
        if not self._closing:
            self.lost.set_result(reason)

    def _wait_for_loss(self, selector: selectors.BaseSelector) -> str:
        """Sends beats until a peer is lost, and returns the reason. Silence is counted in this
        rank's own beats and not by the clock, so that suspending the machine loses no rank."""
        missed, next_beat = Counter[int](), 0.0
        for rank, peer in self._peers.items():
            selector.register(peer, selectors.EVENT_READ, rank)
        while max(missed.values(), default=0) <= SILENT_SECONDS:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + 1
                self._send(_BEAT)
                missed.update(self._peers.keys())
            for key, _ in selector.select(next_beat - time.monotonic()):
                data = b""
                with contextlib.suppress(OSError):
                    data = self._peers[key.data].recv(4096)
                if not data:
                    return f"Rank {key.data} has ended."
                if words := data.replace(_BEAT, b""):
                    return f"Rank {key.data} failed: {words.decode(errors='replace')}"
                missed[key.data] = 0
        return f"Rank {missed.most_common(1)[0][0]} has been silent for {SILENT_SECONDS} s."
