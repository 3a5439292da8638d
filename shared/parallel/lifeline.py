"""A worker's ranks live and die together. One that is waiting for a lost rank, in a kernel or in a
collective, cannot be interrupted, so a thread of its own watches and ends the process."""

import contextlib
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

SILENT_SECONDS = 15
GRACE_SECONDS = 1  # in which a leader tells its clients
_BEAT = b"\0"


class Lifeline:
    def __init__(self, peers: Mapping[int, socket.socket], on_loss: Callable[[str], None]) -> None:
        """`on_loss` gets the reason, on the watching thread."""
        self._peers = peers
        self._on_loss = on_loss
        self._released = False
        threading.Thread(target=self._watch, name="lifeline", daemon=True).start()

    def release(self) -> None:
        """From now on a peer may go."""
        self._released = True

    def last_words(self, text: str) -> None:
        self._send(text.encode(errors="replace"))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around work with other ranks. Its failure is mostly the echo of a loss, so `on_loss` gets
        time to end the process with the real reason."""
        try:
            yield
        except (OSError, RuntimeError):
            time.sleep(3 * GRACE_SECONDS)
            raise

    def _send(self, data: bytes) -> None:
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.send(data, socket.MSG_DONTWAIT)

    def _watch(self) -> None:
        reason = self._wait_for_loss()
        if not self._released:
            self._on_loss(reason)

    def _wait_for_loss(self) -> str:
        """Silence is counted in our own beats, so a machine that was suspended has lost nobody."""
        selector, missed, next_beat = selectors.DefaultSelector(), Counter[int](), 0.0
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
