"""Sets up a command's log, as text or as JSON."""

import argparse
import json
import logging
from datetime import UTC, datetime
from typing import Literal, get_args

from msgspec import Struct

from baton.flags import parsing
from baton.flags.vllm_table import SERVE
from baton.shared.http import request_log
from baton.supervisor import child

Level = Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
Format = Literal["text", "json"]


class _Config(Struct, forbid_unknown_fields=True):
    log_level: Level = "INFO"
    formatter: Format = "text"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "process": child.name(),
            "request_id": request_log.current() or None,
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("log").add_argument
    add("--log-format", choices=get_args(Format), help="(default: text)")
    add("--log-level", type=str.upper, choices=get_args(Level), help="(default: INFO)")
    add("--logging-config", action=parsing.JsonFlag, help="JSON: formatter and log_level")
    add(
        "--disable-log-requests",
        "--disable-uvicorn-access-log",
        **parsing.SWITCH,
        help="log no line for each request",
    )


def words(given: argparse.Namespace) -> list[str]:
    """The flags that give another process the same kind of log."""
    config, quiet = _config(given), ["--disable-log-requests"] * given.disable_log_requests
    return [f"--log-format={config.formatter}", f"--log-level={config.log_level}", *quiet]


def start(given: argparse.Namespace) -> None:
    is_server = "log_format" in given
    config, handler = _config(given) if is_server else _Config(), logging.StreamHandler()
    handler.addFilter(request_log.add_id)
    text = logging.Formatter(f"%(asctime)s {child.name():<8} %(request)s%(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if config.formatter == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("baton").setLevel(config.log_level)
    request_log.log.disabled = is_server and given.disable_log_requests


def _config(given: argparse.Namespace) -> _Config:
    whole = SERVE.sift(argparse.Namespace(logging_config=given.logging_config or {})).logging_config
    config = parsing.typed(whole, _Config, "--logging-config")
    return _Config(given.log_level or config.log_level, given.log_format or config.formatter)
