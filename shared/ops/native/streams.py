"""Measures how this machine reads weights fastest for a lone row, and remembers the result.

csrc/lone_row.h describes the choice. It changes no bit of any answer.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
import xxhash
from filelock import FileLock

from baton.shared.machine import processor_model

log = logging.getLogger(__name__)

STREAMS = (1, 4)
_ROUNDS = 8

# Returns, for each of STREAMS, a function that reads the same weights in that way.
Trials = Callable[[], dict[int, Callable[[], object]]]


class _Choice(msgspec.Struct):
    version: Literal[1]
    streams: Literal[1, 4]


def best_streams(kernels: str, folder: Path, trials: Trials) -> int:
    """Returns the choice that `folder` has for this processor, after measuring it if there is none.
    Workers that start together wait for one measurement, so that they do not disturb it."""
    machine = xxhash.xxh3_64_hexdigest(f"{processor_model()} {kernels}".encode())
    path = folder / f"streams-{machine}.json"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache may be read-only.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(path.read_bytes(), type=_Choice).streams
        streams = _fastest(trials())
        log.info("The %s read a lone row's weights fastest in %d stream(s)", kernels, streams)
        with contextlib.suppress(OSError):
            path.write_bytes(msgspec.json.encode({"version": 1, "streams": streams}))
        return streams


def _fastest(trials: dict[int, Callable[[], object]]) -> int:
    """Alternates between the trials, and judges each by its best time, because other programs can
    only add to it."""
    times = []
    for streams, trial in [*trials.items()] * _ROUNDS:
        start = time.perf_counter()
        trial()
        times.append((time.perf_counter() - start, streams))
    return min(times)[1]
