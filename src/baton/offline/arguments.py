"""Reads the keyword arguments of `LLM` as a worker's flags, so that both have one definition."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from baton.flags import engine_flags, parsing
from baton.flags.engine_flags import WorkerOptions
from baton.flags.vllm_rules import UnsupportedError
from baton.flags.vllm_table import SERVE
from baton.shared.errors import SetupError


def options_of(model: str, arguments: Mapping[str, Any]) -> WorkerOptions:
    """Returns the options that the keywords describe. `None` leaves one at its default."""
    parser = parsing.Parser(add_help=False)
    engine_flags.define(parser)
    defaults, words, foreign = vars(parser.parse_args([])), [f"--model={model}"], {}
    for name, value in arguments.items():
        if name in defaults:
            words += [] if value is None else _words(name, value, defaults[name])
        elif SERVE.is_foreign(name):
            foreign[name] = value  # It may be an object that no flag could spell.
        elif value is not None:
            raise TypeError(f"LLM() got an unexpected keyword argument {name!r}")
    given = parser.parse_args(words, argparse.Namespace(**foreign))
    try:
        options = engine_flags.standalone_options(given)
    except UnsupportedError as error:
        name = error.flag.removeprefix("--").replace("-", "_")
        raise SetupError(f"{name} is not supported. {error.reason}") from None
    engine_flags.log_mappings(given)
    return options


def _words(name: str, value: Any, default: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(default, bool):
        return [] if bool(value) == default else [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(str, value)]
    if isinstance(value, Mapping):
        return [f"--{flag}={json.dumps(value)}"]
    return [f"--{flag}={str(value).removeprefix('torch.') if name == 'dtype' else value}"]
