"""The flag that says how long a step, or a process of `baton up`, may show no sign of life."""

import argparse

from baton.flags import parsing
from baton.shared.protocol.health import HANG_TIMEOUT


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("health").add_argument(
        "--hang-timeout",
        type=parsing.bounded(float, 1),
        default=HANG_TIMEOUT,
        metavar="SECONDS",
        help="end a process that shows no sign of life for this long (default: %(default)s)",
    )
