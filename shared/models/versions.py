"""The checkpoints that a worker is given while it runs, and what they leave on the disk."""

import contextlib
import glob
import os
import secrets
import shutil
from pathlib import Path

from baton.shared.errors import SetupError
from baton.shared.models.holds import remove_unless_held
from baton.shared.models.hub import locate
from baton.shared.models.launch import LaunchFolder
from baton.shared.models.snapshot import Snapshot

_LINK = "link"


class Versions:
    """Keeps a snapshot of each such checkpoint in the launch's folder. Under `baton up` that folder
    outlives the process, so its replacement finds the version that was `current`."""

    def __init__(self, first: Snapshot, worker: str) -> None:
        """`first` is the launch's own model. `worker` is a name that is unique in the launch."""
        self._first = self.current = first
        self._launch = first.launch
        self._prefix = f"update-{worker}-"
        self._retired: set[Path] = set()  # packed files
        if self._launch and self._pointer.exists():
            self.current = Snapshot(self._pointer.resolve())
        for home in self._launch.path.glob(f"{self._prefix}*") if self._launch else ():
            self.discard(home)

    @property
    def _folder(self) -> Path:
        self._launch = self._launch or LaunchFolder.create()
        return self._launch.path

    @property
    def _pointer(self) -> Path:
        return self._folder / f"current-{self._prefix}"

    def take(self, path: str) -> Snapshot:
        """Returns a snapshot of what is at `path` now. Nothing is downloaded."""
        if not os.path.exists(os.path.expanduser(path)):
            raise SetupError(f"There is no folder or file {path[:500]!r}.")
        home = self._folder / f"{self._prefix}{secrets.token_hex(8)}"
        try:
            snapshot = self._first.of_other_weights(locate(path), home)
            (home / _LINK).symlink_to(home)  # `adopt` then needs no room on the disk.
            return snapshot
        except BaseException:
            self.discard(home)
            raise

    def adopt(self, snapshot: Snapshot) -> None:
        """Makes a snapshot the current one, also for a restart, and discards the one before."""
        if self._is_ours(snapshot.home):
            (snapshot.home / _LINK).replace(self._pointer)
        previous, self.current = self.current, snapshot
        self.discard(previous.home)

    def discard(self, home: Path) -> None:
        """Removes a snapshot that was taken here, unless it is the current one."""
        if self._is_ours(home) and home != self.current.home:
            self._retired |= _packed_files(home)
            shutil.rmtree(home, ignore_errors=True)

    def prune(self) -> None:
        """Removes the packed files of discarded versions, or a trainer would fill the disk. One
        that another process still holds is tried again the next time."""
        self._retired -= _packed_files(self._first.home) | _packed_files(self.current.home)
        for file in list(self._retired):
            with contextlib.suppress(OSError):
                if remove_unless_held(file):
                    self._retired.remove(file)

    def _is_ours(self, home: Path) -> bool:
        """Whether this object took the snapshot. A follower may be using one of its leader's."""
        is_here = self._launch is not None and home.parent == self._folder
        return is_here and home.name.startswith(self._prefix)


def _packed_files(home: Path) -> set[Path]:
    """Returns the files that a snapshot links to. Another process may be removing the snapshot."""
    files = set()
    for name in glob.glob("*.packed", root_dir=home):  # `Path.glob` would raise then.
        with contextlib.suppress(FileNotFoundError):
            files.add((home / name).readlink())
    return files
