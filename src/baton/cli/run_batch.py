"""`baton run-batch`: answers one of OpenAI's batch files, without a server."""

import argparse
import contextlib
import gc
import logging
from pathlib import Path

from tqdm import tqdm

from baton.cli import report_flags
from baton.flags import engine_flags
from baton.offline.batch_file import Line, read_lines
from baton.shared.dialects.dialect import Json
from baton.shared.errors import SetupError
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("files").add_argument
    add("--input-file", "-i", type=Path, required=True, help="JSONL, with a request on each line")
    add("--output-file", "-o", type=Path, required=True, help="JSONL, in the same order")
    engine_flags.define(parser)
    parser.set_defaults(run=run, seed=0)


def run(given: argparse.Namespace) -> None:
    options = engine_flags.standalone_options(given)
    lines, path = read_lines(given.input_file), report_flags.writable(given.output_file)
    if path.exists() and path.samefile(given.input_file):
        raise SetupError("--output-file would overwrite --input-file. Choose another.")
    engine_flags.log_mappings(given)
    from baton.offline.batch import run_batch  # These load torch, which other commands do without.
    from baton.runtime.background import BackgroundCore

    failed: list[int] = []

    def deliver(line: Line, outcome: Json | ApiError) -> None:
        output.write(line.result(outcome))
        output.flush()  # An interrupted run keeps what it has.
        if isinstance(outcome, ApiError):
            failed.append(line.number)
        bar.update()

    # Twice what the engine runs, so that it never waits for the next line to be planned.
    most_at_once = 2 * options.limits.sequences * options.parallel.layout.dp
    try:
        with (
            contextlib.closing(BackgroundCore(options)) as background,
            path.open("wb") as output,
            tqdm(total=len(lines), desc="Running batch", unit="req", disable=None) as bar,
        ):
            gc.freeze()  # A full collection over torch's objects would stall the engine.
            background.run(lambda core: run_batch(core, lines, most_at_once, deliver))
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    except ApiError as error:
        raise SetupError(str(error)) from None
    log.info("%d of %d requests were answered in %s", len(lines) - len(failed), len(lines), path)
    if failed:
        log.warning(
            "%d failed, the first on line %d. Their results say why.", len(failed), failed[0]
        )
