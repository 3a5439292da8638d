"""Both sides of a supervised process: how the supervisor starts a child, and how the child picks
up its name, its listening socket, its share of the cores and its predecessor's state."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import psutil

from baton.shared.cores import ClaimTable, CoreShare
from baton.shared.machine import usable_cores

_NAME = "BATON_CHILD_NAME"
_LISTENER = "BATON_CHILD_LISTENER"
_PLAIN_LISTENER = "BATON_CHILD_PLAIN_LISTENER"
_CORES = "BATON_CHILD_CORES"
_STATE = "BATON_CHILD_STATE"
_GRACE_SECONDS = 2


class CoreSlot(NamedTuple):
    """The arguments from which a child builds its `CoreShare`."""

    file: int
    number: int
    decode_share: float | None


class Process(subprocess.Popen[bytes]):
    """A child that runs a `baton` command. It gets a socket that is already listening, so no other
    launch can take its port. It has its own session, so that Ctrl-C reaches only the supervisor."""

    def __init__(
        self,
        child_name: str,
        words: Sequence[str],
        listener: socket.socket,
        environment: Mapping[str, str],
        cores: CoreSlot | None = None,
        quiet: bool = False,
        state: int | None = None,
        plain_listener: socket.socket | None = None,
    ) -> None:
        handed = {_NAME: child_name, _LISTENER: str(listener.fileno()), _CORES: json.dumps(cores)}
        plain = plain_listener.fileno() if plain_listener else None
        handed |= {_STATE: json.dumps(state), _PLAIN_LISTENER: json.dumps(plain)}
        files = [listener.fileno(), cores.file if cores else None, state, plain]
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with listener, theirs:
            super().__init__(
                [sys.executable, "-P", "-m", "baton", *words],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL if quiet else None,
                stderr=subprocess.DEVNULL if quiet else None,
                env={**os.environ, **environment, **handed},
                pass_fds=[file for file in files if file is not None],
                start_new_session=True,
            )

    def error_message(self) -> str:
        """Returns the message that the child passed to `exit_with_error`, or an empty string."""
        try:
            return self._channel.recv(1 << 16).decode(errors="replace")
        except OSError:
            return ""

    def stop(self) -> None:
        """Makes the child exit, as it would if the supervisor had died. A signal would not do:
        SIGTERM starts a drain, and SIGINT may interrupt an import."""
        self._channel.close()

    def kill_tree(self) -> None:
        """Kills the child and its ranks, which would not notice its end if they hung too."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    descendant.kill()
        self.kill()

    def reap(self, seconds: float) -> None:
        """Waits up to `seconds` for the child to exit, and then kills it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        self.kill()
        self.wait()


def exit_with_error(message: str) -> NoReturn:
    """Exits with an error for the user. A child sends the message to its supervisor instead of
    printing it, so that an error that several children meet is shown once."""
    if not is_child():
        sys.exit(f"{name()}: error: {message}")
    with contextlib.suppress(OSError):
        os.write(0, message.encode(errors="replace"))
    sys.exit(1)


def is_child() -> bool:
    return _NAME in os.environ


def name() -> str:
    return os.environ.get(_NAME, "baton")


def inherited_listener() -> socket.socket | None:
    return socket.socket(fileno=int(os.environ[_LISTENER])) if is_child() else None


def inherited_plain_listener() -> socket.socket | None:
    file = json.loads(os.environ.get(_PLAIN_LISTENER, "null"))
    return None if file is None else socket.socket(fileno=file)


def inherited_cores() -> CoreShare | None:
    if not (fields := json.loads(os.environ.get(_CORES, "null"))):
        return None
    given = CoreSlot(*fields)
    return CoreShare(ClaimTable(given.file), given.number, usable_cores(), given.decode_share)


def inherited_state() -> int | None:
    """Returns a file in which a child may leave something for the one that replaces it."""
    file: int | None = json.loads(os.environ.get(_STATE, "null"))
    return file


def exit_with_launcher() -> None:
    """Makes a child exit when its supervisor does. The child's standard input is a socket to the
    supervisor, which closes however the supervisor ends."""

    def watch() -> None:
        with contextlib.suppress(ConnectionResetError):
            os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    if is_child():
        threading.Thread(target=watch, daemon=True).start()
