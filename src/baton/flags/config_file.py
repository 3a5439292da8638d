"""--config: flags from a YAML file, as vLLM reads them."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from baton.flags import parsing
from baton.shared.errors import SetupError

_FLAG = "--config"


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        _FLAG, metavar="FILE", help="YAML with flags, which the command line overrides"
    )


def expand(words: Sequence[str]) -> list[str]:
    """Replaces --config with the file's flags. They go before the others, which so override them.
    `words` are normalized, and begin with the command."""
    if not any(word.partition("=")[0] == _FLAG for word in words):
        return list(words)
    finder = parsing.Parser(prog="baton", add_help=False)
    finder.add_argument(_FLAG, action="append", default=[])
    found, rest = finder.parse_known_args(words)
    settings = {key: value for file in found.config for key, value in _read(Path(file)).items()}
    command = 2 if rest[:1] == ["bench"] else 1
    flags_begin = next((at for at, word in enumerate(rest) if word.startswith("-")), len(rest))
    if flags_begin > command:
        settings.pop("model", None)
    added = [word for key, value in settings.items() for word in _words(key, value)]
    return [*rest[:flags_begin], *parsing.normalize(added), *rest[flags_begin:]]


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = msgspec.yaml.decode(path.expanduser().read_bytes(), type=dict[str, Any] | None)
    except OSError as error:
        raise SetupError(f"Cannot read {_FLAG} {path}: {error.strerror}.") from None
    except msgspec.ValidationError:
        raise SetupError(f"{_FLAG} {path} must map the names of flags to values.") from None
    except msgspec.DecodeError as error:  # Its message quotes the file, which may hold a key.
        mark = getattr(error.__cause__ or error.__context__, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        raise SetupError(f"{_FLAG} {path}{place} is not valid YAML.") from None
    if "config" in (settings or {}):
        raise SetupError(f"{_FLAG} {path} may not name another such file.")
    return dict(settings or {})


def _words(key: str, value: Any) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, bool) and "." not in key:
        opposite = key[3:] if key.startswith(("no-", "no_")) else f"no-{key}"
        return [f"--{key if value else opposite}"]
    if isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    return [
        f"--{key}={json.dumps(value, default=str) if isinstance(value, dict | bool) else value}"
    ]
