"""`baton router`, with the flags of vLLM's example proxy."""

import argparse
import asyncio
import logging

from baton.cli import parsing, server_flags
from baton.router.app import run_router
from baton.router.fleet import Role, Worker
from baton.shared.errors import SetupError
from baton.shared.server.http import http_url

log = logging.getLogger(__name__)

FLAG_PREFIXES: dict[Role, str] = {"prefill": "prefiller", "decode": "decoder"}


def define(parser: argparse.ArgumentParser) -> None:
    server_flags.define(parser)
    add = parser.add_argument_group("workers").add_argument
    for kind, port in zip(FLAG_PREFIXES.values(), (8100, 8200), strict=True):
        add(f"--{kind}-hosts", f"--{kind}-host", nargs="+", default=["127.0.0.1"], metavar="HOST")
        add(f"--{kind}-ports", f"--{kind}-port", nargs="+", default=[port], type=parsing.port)
        add(f"--{kind}-pids", nargs="+", default=[None], type=int, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def _workers(arguments: argparse.Namespace, role: Role) -> list[Worker]:
    """A single host or port stands for all."""
    kind = FLAG_PREFIXES[role]
    columns = [getattr(arguments, f"{kind}_{column}") for column in ("hosts", "ports", "pids")]
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise SetupError(f"--{kind}-hosts and --{kind}-ports must have as many values, or one.")
    rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
    return [Worker(http_url(host, port), role, pid) for host, port, pid in rows]


def run(arguments: argparse.Namespace) -> None:
    workers = _workers(arguments, "prefill") + _workers(arguments, "decode")
    listener = server_flags.listener(arguments)
    log.info("Routing at %s", http_url(*listener.getsockname()[:2]))
    asyncio.run(run_router(workers, listener, server_flags.http_options(arguments)))
