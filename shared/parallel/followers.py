"""The connections between a worker's leader, rank 0, and its followers, from both ends."""

import contextlib
import hmac
import logging
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Literal, TypeVar, cast, get_args

import msgspec

from baton.shared.errors import SetupError
from baton.shared.machine import allowed_cores
from baton.shared.parallel.channel import Channel
from baton.shared.parallel.heartbeat import Heartbeat, RankLostError
from baton.shared.parallel.hosts import RankHost, host_identity
from baton.shared.parallel.launchers import RankLauncher, Rendezvous
from baton.shared.parallel.ring_buffers import MemoryFile

log = logging.getLogger(__name__)

T = TypeVar("T")

JOIN_SECONDS = 600
_GREETING_SECONDS = 5

# Each purpose has a connection of its own, so that KV can move while a step runs.
Purpose = Literal["steps", "kv", "weights", "heartbeat"]


class _Greeting(msgspec.Struct):
    """The first message on each of a follower's connections."""

    secret: bytes
    rank: int
    purpose: Purpose


def _describe_host(memory: MemoryFile) -> RankHost:
    return RankHost(host_identity(), allowed_cores(), memory.path)


class Followers:
    """The leader's connections to the other ranks. Making it starts them and waits until they join.

    If a rank is lost, `lost` gets the reason, the other ranks are ended, and anything that waits on
    a channel raises.
    """

    def __init__(self, launcher: RankLauncher, ranks: int) -> None:
        self.launcher = launcher
        self._channels = channels = _admit(launcher, ranks)
        others = range(1, ranks)
        self.steps = {rank: channels[rank, "steps"] for rank in others}
        self.kv = {rank: channels[rank, "kv"] for rank in others}
        self.weights = {rank: channels[rank, "weights"] for rank in others}
        self._memory = MemoryFile()
        self.heartbeat = Heartbeat({r: channels[r, "heartbeat"].connection for r in others})
        self.lost = self.heartbeat.lost
        self.lost.add_done_callback(self._end_the_others)
        with self.starting():
            self.hosts = [_describe_host(self._memory)]
            self.hosts += [channel.receive(RankHost) for channel in self.steps.values()]

    def broadcast(self, message: object) -> None:
        for channel in self.steps.values():
            channel.send(message)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps a part of start-up. Any error ends the ranks, and a lost rank is a `SetupError`."""
        try:
            with self.heartbeat.guard():
                yield
        except BaseException as error:
            self.close()
            if isinstance(error, RankLostError):
                raise SetupError(str(error)) from None
            raise

    def run_unless_lost(self, work: Callable[[], T]) -> T:
        """Runs `work`, which waits for other ranks and cannot be interrupted, on a thread of its
        own. If a rank is lost first, this raises `RankLostError` and leaves the thread behind."""
        done: Future[Any] = Future()

        def run() -> None:
            try:
                done.set_result(work())
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold threads and sockets.
                done.set_exception(error)

        threading.Thread(target=run, name="connect", daemon=True).start()
        wait([done, self.lost], return_when=FIRST_COMPLETED)
        if not done.done():
            self.heartbeat.check()
        return cast(T, done.result())

    def close(self) -> None:
        """Ends the ranks and frees the connections. Idempotent."""
        self.heartbeat.close()
        self.launcher.close()
        for channel in self._channels.values():
            channel.close()
        self._memory.close()

    def _end_the_others(self, lost: Future[str]) -> None:
        log.error("%s The worker cannot go on without it.", lost.result())
        for channel in self._channels.values():
            channel.shutdown()
        self.launcher.close()


def _admit(launcher: RankLauncher, ranks: int) -> dict[tuple[int, Purpose], Channel]:
    """Starts the ranks, and accepts a connection from each for each purpose."""
    secret, deadline = secrets.token_hex(16), time.monotonic() + JOIN_SECONDS
    missing = {(rank, purpose) for rank in range(1, ranks) for purpose in get_args(Purpose)}
    channels = {}
    try:
        listener = socket.create_server((launcher.host, 0), backlog=1024)
    except OSError as error:
        raise SetupError(f"Cannot listen for ranks on {launcher.host}: {error.strerror}.") from None
    with listener, contextlib.ExitStack() as on_error:
        listener.settimeout(0.2)
        launcher.start(Rendezvous(launcher.host, listener.getsockname()[1], secret))
        while missing:
            launcher.check()
            if time.monotonic() > deadline:
                raise SetupError(f"Rank {min(missing)[0]} did not join within {JOIN_SECONDS} s.")
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                channel = Channel(listener.accept()[0])
                channel.connection.settimeout(_GREETING_SECONDS)
                greeting = channel.receive(_Greeting, limit=1024)
                channel.connection.settimeout(None)
                if hmac.compare_digest(greeting.secret, secret.encode()):
                    missing.discard((greeting.rank, greeting.purpose))
                    channels[greeting.rank, greeting.purpose] = channel
                    on_error.callback(channel.close)
        on_error.pop_all()
    return channels


class Leader:
    """A follower's connections to rank 0. `heartbeat.lost` tells when the leader has gone."""

    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        def dial(purpose: Purpose) -> Channel:
            channel = Channel(socket.create_connection((rendezvous.host, rendezvous.port)))
            channel.send(_Greeting(rendezvous.secret.encode(), rank, purpose))
            return channel

        self._memory = MemoryFile()
        try:
            self.steps, self.kv, self.weights, heartbeat = map(dial, get_args(Purpose))
            self.steps.send(_describe_host(self._memory))
            heartbeat.connection.recv(1)  # The first beat comes when all ranks have joined.
        except OSError as error:
            raise SetupError(f"Cannot reach rank 0 at {rendezvous.host}: {error}.") from None
        self.heartbeat = Heartbeat({0: heartbeat.connection})
