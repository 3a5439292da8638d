"""`baton serve`: one worker."""

import argparse
import asyncio
import logging

from baton.cli import engine_flags, server_flags

log = logging.getLogger(__name__)


def define(parser: argparse.ArgumentParser) -> None:
    server_flags.define(parser)
    engine_flags.define(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    options = engine_flags.worker_options(arguments)
    listener = server_flags.listener(arguments)  # before the slow part, to fail early
    engine_flags.log_mappings(arguments)
    log.info("Loading %s", options.model.model)
    from baton.cli.worker import Worker  # This loads torch, which the other commands do without.

    asyncio.run(Worker(options).serve(listener, server_flags.http_options(arguments)))
