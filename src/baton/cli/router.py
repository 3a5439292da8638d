"""`baton router`, with the flags of vLLM's example proxy."""

import argparse
import logging
import re
from dataclasses import fields
from typing import Any

from baton.cli import server_flags
from baton.flags import parsing
from baton.router.app import run_router
from baton.router.discovery import Service
from baton.router.options import RouterOptions
from baton.router.roster import Roster
from baton.router.worker import Role, Worker
from baton.shared.errors import SetupError
from baton.shared.http import event_loop
from baton.shared.http.server import http_url
from baton.supervisor import child

log = logging.getLogger(__name__)

FLAG_PREFIXES: dict[Role, str] = {"prefill": "prefiller", "decode": "decoder"}
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORTS: dict[Role, int] = {"prefill": 8100, "decode": 8200}


def define(parser: argparse.ArgumentParser) -> None:
    server_flags.define(parser)
    add = parser.add_argument_group("workers").add_argument
    for role, kind in FLAG_PREFIXES.items():
        hosts, ports = f"default: {DEFAULT_HOST}", f"default: {DEFAULT_PORTS[role]}"
        ports += ", or none if only decode workers are given" if role == "prefill" else ""
        add(f"--{kind}-hosts", f"--{kind}-host", nargs="+", metavar="HOST", help=hosts)
        add(f"--{kind}-ports", f"--{kind}-port", nargs="*", type=parsing.port, help=ports)
        add(
            f"--{kind}-service",
            nargs="+",
            action="extend",
            default=[],
            type=_name_and_port,
            metavar="NAME:PORT",
            help=f"use a {role} worker at each address that the name has, as these change",
        )
    add(
        "--discovery-interval",
        type=parsing.bounded(float, 0.01),
        default=2.0,
        metavar="SECONDS",
        help="between two look-ups of a service (default: %(default)s)",
    )
    add("--model-label", default="", metavar="NAME", help="for the live page, while workers load")
    define_routing(parser, RouterOptions())
    parser.set_defaults(run=run)


def _name_and_port(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?a)([\w-]{1,63}(?:\.[\w-]{1,63})*\.?):(\d{1,5})", text)
    if not found or not 0 < int(found[2]) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a port, such as decode:8000")
    return found[1], int(found[2])


def define_routing(parser: argparse.ArgumentParser, defaults: RouterOptions) -> None:
    group, whole = parser.add_argument_group("routing"), parsing.bounded(int, 0)

    def add(flag: str, text: str, **how: Any) -> None:
        default = getattr(defaults, flag.replace("-", "_"))
        group.add_argument(f"--{flag}", default=default, help=f"{text} (default: {default})", **how)

    add("policy", "how workers are chosen", choices=["cache_aware", "round_robin"])
    add("split-threshold", "fewer uncached prompt tokens skip prefill", type=whole)
    add("max-concurrent-requests", "more get 429", type=parsing.count)
    add("max-retries", "failovers in a row that bring no token", type=whole)
    add("health-timeout", "seconds until a silent worker is down", type=parsing.positive)
    add("worker-wait", "seconds to wait for a decode worker", type=parsing.bounded(float, 0))
    group.add_argument(
        "--require-same-fingerprint",
        **parsing.SWITCH,
        help="refuse a worker that could give other answers than the rest",
    )


def routing_words(arguments: argparse.Namespace) -> list[str]:
    values = {each.name: getattr(arguments, each.name) for each in fields(RouterOptions)}
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in values.items()
        if value is not False
    ]


def listed_workers(arguments: argparse.Namespace) -> list[Worker]:
    """Returns the workers that the flags name. Flags for decode alone imply no prefill worker, and
    a service implies no worker of either role."""
    if _services(arguments):
        named = (role for role in FLAG_PREFIXES if _given(arguments, role) != (None, None))
        return [worker for role in named for worker in _workers(arguments, role)]
    only_decode = _given(arguments, "prefill") == (None, None) != _given(arguments, "decode")
    return ([] if only_decode else _workers(arguments, "prefill")) + _workers(arguments, "decode")


def _services(arguments: argparse.Namespace) -> list[Service]:
    return [
        Service(role, name, port, arguments.discovery_interval)
        for role, kind in FLAG_PREFIXES.items()
        for name, port in getattr(arguments, f"{kind}_service")
    ]


def _given(arguments: argparse.Namespace, role: Role) -> tuple[list[str] | None, list[int] | None]:
    kind = FLAG_PREFIXES[role]
    return getattr(arguments, f"{kind}_hosts"), getattr(arguments, f"{kind}_ports")


def _workers(arguments: argparse.Namespace, role: Role) -> list[Worker]:
    """Pairs a role's hosts with its ports. A single host or port applies to all its workers."""
    kind, (hosts, ports) = FLAG_PREFIXES[role], _given(arguments, role)
    columns: list[list[Any]] = [
        hosts or [DEFAULT_HOST],
        [DEFAULT_PORTS[role]] if ports is None else ports,
    ]
    if not all(columns):
        return []
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise SetupError(f"--{kind}-hosts and --{kind}-ports must have as many values, or one.")
    rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
    return [Worker(http_url(host, port), role) for host, port in rows]


def run(arguments: argparse.Namespace) -> None:
    roster = None if (file := child.inherited_state()) is None else Roster(file)
    if not roster or (workers := roster.load()) is None:
        workers = listed_workers(arguments)
    options = RouterOptions(*(getattr(arguments, each.name) for each in fields(RouterOptions)))
    listener, http = server_flags.listener(arguments), server_flags.http_options(arguments)
    host, port = listener.getsockname()[:2]
    log.info("Routing at %s", http_url(host, port, secure=bool(http.tls)))
    services, model = _services(arguments), arguments.model_label
    event_loop.run(run_router(workers, listener, http, options, roster, services, model))
