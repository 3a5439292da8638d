"""`baton router`, with the flags of vLLM's example proxy."""

import argparse
import asyncio
import logging
from dataclasses import fields
from typing import Any

from baton.cli import server_flags
from baton.flags import parsing
from baton.router.app import run_router
from baton.router.options import RouterOptions
from baton.router.worker import Role, Worker
from baton.shared.errors import SetupError
from baton.shared.http.server import http_url

log = logging.getLogger(__name__)

FLAG_PREFIXES: dict[Role, str] = {"prefill": "prefiller", "decode": "decoder"}


def define(parser: argparse.ArgumentParser) -> None:
    server_flags.define(parser)
    add = parser.add_argument_group("workers").add_argument
    for kind, port in zip(FLAG_PREFIXES.values(), (8100, 8200), strict=True):
        add(f"--{kind}-hosts", f"--{kind}-host", nargs="+", default=["127.0.0.1"], metavar="HOST")
        add(f"--{kind}-ports", f"--{kind}-port", nargs="*", default=[port], type=parsing.port)
    define_routing(parser, RouterOptions())
    parser.set_defaults(run=run)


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


def routing_words(arguments: argparse.Namespace) -> list[str]:
    return [f"--{each.name}={getattr(arguments, each.name)}" for each in fields(RouterOptions)]


def _workers(arguments: argparse.Namespace, role: Role) -> list[Worker]:
    """A single host or port stands for all."""
    kind = FLAG_PREFIXES[role]
    columns = [getattr(arguments, f"{kind}_{column}") for column in ("hosts", "ports")]
    if not all(columns):
        return []
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise SetupError(f"--{kind}-hosts and --{kind}-ports must have as many values, or one.")
    rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
    return [Worker(http_url(host, port), role) for host, port in rows]


def run(arguments: argparse.Namespace) -> None:
    workers = _workers(arguments, "prefill") + _workers(arguments, "decode")
    options = RouterOptions(*(getattr(arguments, each.name) for each in fields(RouterOptions)))
    listener = server_flags.listener(arguments)
    log.info("Routing at %s", http_url(*listener.getsockname()[:2]))
    asyncio.run(run_router(workers, listener, server_flags.http_options(arguments), options))
