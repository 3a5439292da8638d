"""The temporary folder in which a launch keeps what its workers started with. Loads no torch.

A launch is `baton up` with all its workers, or else a single worker or `LLM`.
"""

import contextlib
import glob
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from baton.shared.errors import SetupError
from baton.shared.models.hashing import short_hash
from baton.shared.models.holds import claimed, hold

_VARIABLE = "BATON_LAUNCH_FOLDER"
_PREFIX = "baton-launch-"
_NEW_SECONDS = 60  # A younger folder is never taken as abandoned, since it may not be held yet.
_POLL_SECONDS = 0.2


class LaunchFolder:
    """A launch's folder. If this process made it, it lasts as long as this object."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls) -> "LaunchFolder":
        try:
            _remove_abandoned()
            folder = cls(Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve())
        except OSError as error:
            raise SetupError(f"Cannot make a temporary folder: {error}. Set TMPDIR.") from None
        descriptor = os.open(folder.path, os.O_RDONLY)
        hold(descriptor)  # systemd-tmpfiles spares a locked folder too.
        weakref.finalize(folder, _remove, folder.path, descriptor, os.getpid())
        return folder

    @classmethod
    def inherited(cls) -> "LaunchFolder | None":
        """Returns the folder of the `baton up` that started this process, if one did."""
        if _VARIABLE not in os.environ:
            return None
        if not (path := Path(os.environ[_VARIABLE])).is_dir():
            raise SetupError(
                f"{path} is gone, so the model that this launch started with is unknown. "
                "Start baton up again."
            )
        return cls(path)

    @contextlib.contextmanager
    def place_for(self, kind: str, name: str) -> Iterator[Path]:
        """Yields the path at which to keep something, while no other worker uses that path."""
        path = self.path / f"{kind}-{short_hash(name)}"
        with FileLock(path.with_suffix(".lock")):
            yield path


@contextlib.contextmanager
def keeping_models() -> Iterator[None]:
    """Gives the workers that this process starts one launch folder. The packed files that they map
    stay held until the block ends, so that none is pruned while its worker is being restarted."""
    folder, done = LaunchFolder.create(), threading.Event()
    holder = threading.Thread(target=_hold_packed_files, args=(folder.path, done), daemon=True)
    holder.start()
    os.environ[_VARIABLE] = str(folder.path)
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
        done.set()
        holder.join()


def _hold_packed_files(folder: Path, done: threading.Event) -> None:
    """Holds each packed file to which a snapshot links. A file that is packed again is a new file
    under the same name, so the links are followed again and again."""
    held = contextlib.ExitStack()
    while not done.wait(_POLL_SECONDS):
        with held:  # The new holds begin before the old ones end.
            held = contextlib.ExitStack()
            # `Path.glob` would raise if a worker removed a snapshot meanwhile.
            for link in glob.glob("*/*.packed", root_dir=folder):
                with contextlib.suppress(OSError):
                    hold(held.enter_context((folder / link).open("rb")).fileno())
    held.close()


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave the folder to its parent.
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)


def _remove_abandoned() -> None:
    """Removes the folders of launches that were killed."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if path.is_dir() and time.time() - path.stat().st_mtime > _NEW_SECONDS:
                with claimed(path) as free:
                    if free:
                        shutil.rmtree(path)
