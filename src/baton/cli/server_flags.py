"""The flags that every server has."""

import argparse
import os
import socket

from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.http.keys import clean_key
from baton.shared.http.server import API_KEY_VARIABLE, HttpOptions, listen
from baton.supervisor import child

_TIMES = "send_timeout", "drain_timeout", "sse_keep_alive_interval"


def _api_key(given: str) -> str:
    try:
        return clean_key(given, f"it (or ${API_KEY_VARIABLE})")
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=parsing.port, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        type=_api_key,
        default=os.environ.get(API_KEY_VARIABLE),
        help=f"required on every route but /health (default: ${API_KEY_VARIABLE})",
    )
    add(
        "--send-timeout",
        type=parsing.positive,
        default=HttpOptions.send_timeout,
        metavar="SECONDS",
        help="cut off a client that leaves its stream unread this long (default: %(default)s)",
    )
    add(
        "--drain-timeout",
        type=parsing.bounded(float, 0),
        default=HttpOptions.drain_timeout,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM (default: %(default)s)",
    )
    add(
        "--sse-keep-alive-interval",
        type=parsing.bounded(float, 0),
        default=HttpOptions.sse_keep_alive_interval,
        metavar="SECONDS",
        help="break a stream's silence after this long; 0 never does (default: %(default)s)",
    )
    add("--disable-log-requests", action="store_true", help="log no line for each request")


def shared_words(arguments: argparse.Namespace) -> list[str]:
    """Those of the flags that `baton up` gives to all its processes."""
    words = [f"--{name}={getattr(arguments, name)}" for name in _TIMES]
    return words + ["--disable-log-requests"] * arguments.disable_log_requests


def http_options(arguments: argparse.Namespace) -> HttpOptions:
    return HttpOptions(arguments.api_key, **{name: getattr(arguments, name) for name in _TIMES})


def listener(arguments: argparse.Namespace) -> socket.socket:
    return child.inherited_listener() or listen(arguments.host, arguments.port)
