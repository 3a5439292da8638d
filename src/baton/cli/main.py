"""The entry point of the `baton` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata

from baton.cli import (
    bench,
    bench_split,
    bench_throughput,
    cache,
    chat,
    doctor,
    log_setup,
    router,
    run_batch,
    serve,
    server_flags,
    up,
)
from baton.flags import config_file
from baton.flags.parsing import Parser, UsageError, normalize
from baton.flags.vllm_table import BENCH_SERVE, SERVE
from baton.shared.errors import SetupError
from baton.shared.http import stop_signals
from baton.shared.machine import allow_many_sockets
from baton.supervisor import child


def build_parser() -> Parser:
    parser = Parser(prog="baton", description="An LLM server that splits prefill from decode.")
    parser.add_argument("--version", action="version", version=metadata.version("baton-serve"))
    commands = parser.add_subparsers(required=True, dest="command")
    up.define(commands.add_parser("up", help="start a router, a prefill and a decode worker"))
    serve.define(commands.add_parser("serve", help="start one worker"))
    router.define(commands.add_parser("router", help="start a router for running workers"))
    chat.define(commands.add_parser("chat", help="talk to a running server"))
    run_batch.define(commands.add_parser("run-batch", help="answer a file of requests offline"))
    cache.define(commands.add_parser("cache", help="list and prune files of packed weights"))
    doctor.define(commands.add_parser("doctor", help="check this machine and its kernels"))
    benches = commands.add_parser("bench", help="measure a server or the engine")
    kinds = benches.add_subparsers(required=True, dest="kind")
    bench.define(kinds.add_parser("serve", help="put load on an OpenAI server"))
    bench_split.define(kinds.add_parser("split", help="find out whether splitting pays here"))
    bench_throughput.define(kinds.add_parser("throughput", help="time the engine on one batch"))
    return parser


def parse_command_line(argv: Sequence[str], parser: Parser) -> argparse.Namespace:
    """Parses a command line in any of vLLM's spellings. One without a command asks for help. The
    result's `words` are those after the command, in the form that the parser takes."""
    words = [*argv, "--help"] if list(argv) in ([], ["bench"]) else normalize(argv)
    words = _with_full_flags(config_file.expand(words), parser)
    words = server_flags.with_single_keys_before_model(words)
    arguments = parser.parse_args(words)
    arguments.words = words[1:]
    return arguments


def _with_full_flags(words: list[str], parser: Parser) -> list[str]:
    """Completes the abbreviations of vLLM's flags, for the commands that take those."""
    for command, table in (["serve"], SERVE), (["up"], SERVE), (["bench", "serve"], BENCH_SERVE):
        if words[: len(command)] == command:
            own = parser.subparser(command)
            return [table.spelt_out(word, own) for word in words]
    return words


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The cores belong to the kernels.
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in ("serve", "router"):
            stop_signals.interrupt_start_up()
        else:  # A shell starts background jobs with SIGINT ignored, so its handler is set as well.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.default_int_handler)
        child.exit_with_launcher()
        arguments = parse_command_line(argv, build_parser())
        log_setup.start(arguments)
        allow_many_sockets()
        arguments.run(arguments)
    except UsageError as error:
        print(f"{error.command}: error: {error} (see --help)", file=sys.stderr)
        sys.exit(2)
    except SetupError as error:
        child.exit_with_error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
