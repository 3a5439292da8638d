"""Passes the changes made through /workers from one router of `baton up` to its replacement."""

import os
from collections.abc import Iterable

import msgspec

from baton.router.worker import Role, Worker


class Roster:
    """The fleet as one line of JSON, in a nameless file that lasts as long as the launch. Whatever
    follows that line is left over from a longer one, or is the zeros that reserve disk space."""

    def __init__(self, file: int) -> None:
        self._file = file

    def save(self, workers: Iterable[Worker]) -> None:
        entries = [(worker.url, worker.role, worker.drained) for worker in workers]
        os.pwrite(self._file, msgspec.json.encode(entries) + b"\n", 0)

    def load(self) -> list[Worker] | None:
        """Returns the workers, or None if the fleet has never been changed."""
        line = os.pread(self._file, os.fstat(self._file).st_size, 0).partition(b"\n")[0]
        if not line.strip(b"\0"):
            return None
        entries = msgspec.json.decode(line, type=list[tuple[str, Role, bool]])
        return [Worker(url, role, drained=drained) for url, role, drained in entries]
