"""`baton serve`: one worker."""

import argparse
import logging
import os
from dataclasses import replace

from baton.cli import hang_flag, server_flags
from baton.flags import engine_flags

log = logging.getLogger(__name__)


def define(parser: argparse.ArgumentParser) -> None:
    server_flags.define(parser)
    hang_flag.define(parser)
    engine_flags.define(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    """Runs a worker. It imports torch only here, because the other commands do without it."""
    options = engine_flags.worker_options(arguments)
    if options.parallel.launcher == "external_launcher" and os.environ.get("RANK", "0") != "0":
        from baton.runtime.engine import follow_external_leader

        return follow_external_leader(options)
    # These come before the slow part, to fail early.
    listener, http = server_flags.listener(arguments), server_flags.http_options(arguments)
    engine_flags.log_mappings(arguments)
    log.info("Loading %s", options.model.model)
    from baton.cli.worker import run_worker
    from baton.shared.models.snapshot import with_kept_files

    options = replace(options, prompts=with_kept_files(options.prompts))
    run_worker(options, listener, http, arguments.hang_timeout)
