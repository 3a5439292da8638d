"""Parses and checks the flags for latency targets and output files."""

import argparse
import os
from pathlib import Path

from baton.bench import report
from baton.shared.errors import SetupError

PICTURES = ".png", ".svg", ".pdf"


def target(text: str) -> tuple[str, float]:
    name, _, limit = text.partition(":")
    if name not in report.LATENCIES or not limit.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not ttft:MS, tpot:MS, itl:MS or e2el:MS")
    return name, float(limit)


def picture(text: str) -> Path:
    if Path(text).suffix.lower() not in PICTURES:
        raise argparse.ArgumentTypeError(f"{text} must end in {', '.join(PICTURES)}")
    return Path(text)


def writable(path: Path) -> Path:
    """Raises unless `path` can be written. Call it before a run, which may be long."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(f"Cannot write {path}.")
    return path
