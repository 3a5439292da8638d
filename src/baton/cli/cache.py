"""`baton cache`: lists and removes files of packed weights."""

import argparse
import time
from collections.abc import Sequence
from datetime import datetime

from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.models.packed_cache import (
    CachedFile,
    cache_folder,
    cached_files,
    remove_leftovers,
)

_DAY_SECONDS = 24 * 60 * 60


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, action="list")
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="show the files (the default)")
    add = actions.add_parser(
        "prune",
        help="remove files that are not in use",
        description="Removes the files that any of the flags select, or without a flag the stale "
        "and the orphaned ones. A file that a worker or a launch is using always stays.",
    ).add_argument
    add("--stale", action="store_true", help="of a changed checkpoint, or of another version")
    add("--orphaned", action="store_true", help="of a checkpoint whose folder is gone")
    add(
        "--older-than",
        type=parsing.bounded(float, 0),
        metavar="DAYS",
        help="on which no worker has started for this long",
    )
    add("--all", action="store_true", help="every file")
    add("--dry-run", action="store_true", help="only show what would be removed")


def run(given: argparse.Namespace) -> None:
    folder = cache_folder()
    try:
        files = cached_files(folder)
        if given.action == "prune":
            _prune([file for file in files if _is_selected(file, given)], given.dry_run)
            if not given.dry_run:
                remove_leftovers(folder)
        else:
            _print_table(files)
            print(f"{_total(files)} in {folder}")
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename or folder}: {error.strerror}.") from None


def _is_selected(file: CachedFile, given: argparse.Namespace) -> bool:
    if not (given.all or given.stale or given.orphaned or given.older_than is not None):
        return file.state != "current"
    days = (time.time() - file.last_used) / _DAY_SECONDS
    return bool(
        given.all
        or (given.stale and file.state == "stale")
        or (given.orphaned and file.state == "orphaned")
        or (given.older_than is not None and days > given.older_than)
    )


def _prune(files: Sequence[CachedFile], dry_run: bool) -> None:
    removed = [file for file in files if not file.in_use and (dry_run or file.remove())]
    _print_table(removed)
    print(f"{'Would remove' if dry_run else 'Removed'} {_total(removed)}")
    if kept := [file for file in files if file not in removed]:
        print(f"Kept {_total(kept)} in use")


def _print_table(files: Sequence[CachedFile]) -> None:
    rows = [
        (
            file.path.name,
            f"{file.size / 1e9:.2f} GB",
            datetime.fromtimestamp(file.last_used).strftime("%Y-%m-%d %H:%M"),
            file.state + ", in use" * file.in_use,
            file.source or "unknown",
        )
        for file in files
    ]
    if rows:
        rows.insert(0, ("FILE", "SIZE", "LAST USED", "STATE", "CHECKPOINT"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _total(files: Sequence[CachedFile]) -> str:
    size = sum(file.size for file in files)
    return f"{len(files)} file{'s' * (len(files) != 1)} ({size / 1e9:.2f} GB)"
