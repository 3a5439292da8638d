"""Rank 0 leads a worker. The others follow: they dial it, and then do as it says."""

import contextlib
import hmac
import logging
import os
import secrets
import socket
import time
from concurrent.futures import Future
from typing import Literal, get_args

import msgspec

from baton.shared.errors import SetupError
from baton.shared.machine import allowed_cores
from baton.shared.parallel.channel import Channel
from baton.shared.parallel.hosts import Site, host_identity
from baton.shared.parallel.launchers import Invitation, RankLauncher
from baton.shared.parallel.lifeline import GRACE_SECONDS, Lifeline
from baton.shared.parallel.pipes import offer_memory

log = logging.getLogger(__name__)

JOIN_SECONDS = 600
_GREETING_SECONDS = 5

# Each has a connection of its own, so that KV moves while a step runs.
Purpose = Literal["steps", "kv", "lifeline"]


class _Greeting(msgspec.Struct):
    secret: bytes
    rank: int
    purpose: Purpose


def _own_site() -> Site:
    return Site(host_identity(), allowed_cores(), offer_memory())


class Followers:
    """The leader's end. If one is lost, `lost` gets the reason and the process soon exits."""

    def __init__(self, launcher: RankLauncher, ranks: int) -> None:
        self.launcher = launcher
        self.lost: Future[str] = Future()
        self.lost.set_running_or_notify_cancel()  # Nobody who waits for it can cancel it.
        channels, others = _admit(launcher, ranks), range(1, ranks)
        self.steps = {rank: channels[rank, "steps"] for rank in others}
        self.kv = {rank: channels[rank, "kv"] for rank in others}
        lifelines = {rank: channels[rank, "lifeline"].connection for rank in others}
        self.lifeline = Lifeline(lifelines, self._exit)
        with self.lifeline.guard():
            self.sites = [_own_site(), *(each.receive(Site) for each in self.steps.values())]

    def tell(self, message: object) -> None:
        for channel in self.steps.values():
            channel.send(message)

    def _exit(self, reason: str) -> None:
        log.error("%s The worker cannot go on without it.", reason)
        self.lost.set_result(reason)
        self.launcher.close()
        time.sleep(GRACE_SECONDS)
        os._exit(1)


def _admit(launcher: RankLauncher, ranks: int) -> dict[tuple[int, Purpose], Channel]:
    secret, deadline = secrets.token_hex(16), time.monotonic() + JOIN_SECONDS
    missing = {(rank, purpose) for rank in range(1, ranks) for purpose in get_args(Purpose)}
    channels = {}
    try:
        listener = socket.create_server((launcher.host, 0), backlog=1024)
    except OSError as error:
        raise SetupError(f"Cannot listen for ranks on {launcher.host}: {error.strerror}.") from None
    with listener:
        listener.settimeout(0.2)
        launcher.start(Invitation(launcher.host, listener.getsockname()[1], secret))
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
    return channels


class Leader:
    """A follower's end. The process exits when the leader goes."""

    def __init__(self, invitation: Invitation, rank: int) -> None:
        def dial(purpose: Purpose) -> Channel:
            channel = Channel(socket.create_connection((invitation.host, invitation.port)))
            channel.send(_Greeting(invitation.secret.encode(), rank, purpose))
            return channel

        try:
            self.steps, self.kv, lifeline = map(dial, get_args(Purpose))
            self.steps.send(_own_site())
            lifeline.connection.recv(1)  # The first beat comes when all ranks have joined.
        except OSError as error:
            raise SetupError(f"Cannot reach rank 0 at {invitation.host}: {error}.") from None
        self.lifeline = Lifeline({0: lifeline.connection}, lambda reason: os._exit(0))
