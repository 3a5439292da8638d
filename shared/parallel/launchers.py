"""Ways to start a worker's followers. Each calls a module's `follow(rendezvous, rank, gpu)`."""

import contextlib
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta

import msgspec
import torch.distributed as dist

from baton.shared.errors import SetupError
from baton.shared.parallel.hosts import address_towards


@dataclass(frozen=True)
class Rendezvous:
    """Where followers reach the leader, and the secret with which they prove that they belong."""

    host: str
    port: int
    secret: str


class RankLauncher(ABC):
    """Starts and ends the followers of one worker."""

    host = "127.0.0.1"  # where the leader listens
    gpu = 0  # the leader's GPU

    @abstractmethod
    def start(self, rendezvous: Rendezvous) -> None:
        """Starts the followers, or tells running ones where the leader is. It does not wait."""

    @abstractmethod
    def check(self) -> None:
        """Raises if a rank is known to have ended before it joined."""

    @abstractmethod
    def close(self) -> None:
        """Ends the ranks that it started. Idempotent."""


class LocalProcesses(RankLauncher):
    """Runs each follower as a child process on this host."""

    def __init__(self, module: str, ranks: int) -> None:
        self._command = [sys.executable, "-P", "-m", module]
        self._ranks = ranks
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, rendezvous: Rendezvous) -> None:
        for rank in range(1, self._ranks):
            # The process gets its own session, so that Ctrl-C reaches the leader alone.
            process = subprocess.Popen(
                [*self._command, str(rank)], stdin=subprocess.PIPE, start_new_session=True
            )
            self._processes.append(process)
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:  # `check` reports its end.
                process.stdin.write(msgspec.json.encode(rendezvous))

    def check(self) -> None:
        for rank, process in enumerate(self._processes, 1):
            if (status := process.poll()) is not None:
                raise SetupError(f"Rank {rank} exited with status {status} during start-up.")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


class ExternalLauncher(RankLauncher):
    """For ranks that torchrun, or anything that sets its variables, has started with one command
    each. The leader publishes the rendezvous in the store at $MASTER_ADDR."""

    def __init__(self, ranks: int) -> None:
        rank, size = external_rank()
        if size != ranks:
            raise SetupError(f"WORLD_SIZE is {size}, but -tp times -dp is {ranks}.")
        self.host = address_towards(os.environ["MASTER_ADDR"])
        self.gpu = int(os.environ.get("LOCAL_RANK", "0"))
        self.rank = rank
        self._key = f"baton/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/invitation"
        try:
            self._store, *_ = next(dist.rendezvous("env://", timeout=timedelta(minutes=10)))
        except (RuntimeError, ValueError) as error:
            raise SetupError(f"The ranks did not meet at $MASTER_ADDR: {error}") from None

    def start(self, rendezvous: Rendezvous) -> None:
        self._store.set(self._key, msgspec.json.encode(rendezvous).decode())

    def rendezvous(self) -> Rendezvous:
        """Waits for the leader to publish the rendezvous. Followers call this."""
        try:
            return msgspec.json.decode(self._store.get(self._key), type=Rendezvous)
        except RuntimeError:
            raise SetupError("Rank 0 did not start. Its log has the cause.") from None

    def check(self) -> None:
        """Does nothing, because watching the processes is the outside launcher's job."""

    def close(self) -> None:
        """Does nothing. The followers end when their heartbeat with the leader stops."""


def external_rank() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks, from torchrun's variables."""
    names = "RANK", "WORLD_SIZE", "MASTER_PORT"
    if "MASTER_ADDR" not in os.environ or not all(os.getenv(n, "").isdecimal() for n in names):
        raise SetupError(
            "external_launcher needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. "
            "Start the worker with torchrun."
        )
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
