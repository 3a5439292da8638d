"""`baton doctor`: describes the machine, and checks each back end's arithmetic."""

import argparse
import sys

from baton.flags.engine_flags import KERNELS


def define(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Lists the hardware and the kernels, and checks each back end against the expected bits "
        "and the portable kernels. Exits with 1 if any check fails."
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="check only this device")
    parser.add_argument("--kernels", choices=KERNELS, help="check only these kernels")
    parser.set_defaults(run=run)


def run(given: argparse.Namespace) -> None:
    from baton.runtime.doctor import examine  # It loads torch, which the router does without.

    if not examine(given.device, given.kernels):
        sys.exit(1)
