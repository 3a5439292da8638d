"""Measures which of the kernels' ways of working are fastest here, and remembers the result."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from timeit import timeit
from typing import Literal

import msgspec
import xxhash
from filelock import FileLock

from baton.shared.machine import processor_model

log = logging.getLogger(__name__)

_ROUNDS = 9


class Tuning(msgspec.Struct, frozen=True):
    """The choices that depend on the processor. None of them changes a bit of any answer.
    They are measured in this order."""

    short_turns: bool  # how a lone row reads tiles of floats or int8 in turn (lone_row.h)
    streams: Literal[1, 4]  # how many such tiles it reads in turn
    non_temporal: bool  # how to prefetch weights and keys that are read once (prefetch.h)
    code_streams: Literal[1, 4]  # as `streams`, for tiles of codes (code_lone_row.h)
    shifted_sums: bool  # how AVX2 adds up products in int8 (dot_shifted.h)
    shared_stretches: bool  # how a few blocks of rows read a tile (many_rows.h)


UNMEASURED = Tuning(
    short_turns=False,
    streams=4,
    non_temporal=False,
    code_streams=1,
    shifted_sums=False,
    shared_stretches=False,
)
OPPOSITE = Tuning(
    short_turns=True,
    streams=1,
    non_temporal=True,
    code_streams=4,
    shifted_sums=True,
    shared_stretches=True,
)

Trial = Callable[[], object]
# Takes the name of a choice. Returns a function that prepares work whose speed depends on it.
Trials = Callable[[str], Callable[[Tuning], Trial]]


class _Record(msgspec.Struct):
    version: Literal[1]
    tuning: Tuning


def best_tuning(kernels: str, folder: Path, trials: Trials) -> Tuning:
    """Returns what `folder` has for this processor, after measuring it if there is nothing.
    Workers that start together wait for one measurement, so that they do not disturb it."""
    machine = xxhash.xxh3_64_hexdigest(f"{processor_model()} {kernels}".encode())
    path = folder / f"tuning-{machine}.json"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache may be read-only.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(path.read_bytes(), type=_Record).tuning
        tuning = _measure(trials)
        log.info("The %s are fastest here with %s", kernels, tuning)
        with contextlib.suppress(OSError):
            path.write_bytes(msgspec.json.encode(_Record(1, tuning)))
        return tuning


def _measure(trials: Trials) -> Tuning:
    best = UNMEASURED
    for choice, value in msgspec.structs.asdict(OPPOSITE).items():
        rivals = msgspec.structs.replace(best, **{choice: value}), best
        if _is_faster(*map(trials(choice), rivals)):
            best = rivals[0]
    return best


def _is_faster(trial: Trial, other: Trial) -> bool:
    """Whether `trial` wins most rounds. Best times would mislead, because a virtual machine's
    bandwidth can change by half from one round to the next."""
    wins = sum(timeit(trial, number=1) < timeit(other, number=1) for _ in range(_ROUNDS))
    return 2 * wins > _ROUNDS
