"""The program that a worker's followers run.

Usage: python -m baton.runtime.rank RANK, with the rendezvous as JSON on standard input.
"""

import gc
import logging
import os
import sys
from typing import NoReturn

import msgspec
import torch

from baton.runtime.policy import GPU_MEMORY_ADVICE, policy
from baton.shared.engine import startup
from baton.shared.errors import SetupError
from baton.shared.parallel.followers import Leader
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.parallel.launchers import Rendezvous

log = logging.getLogger(__name__)


def follow(rendezvous: Rendezvous, rank: int, gpu: int, external: bool = False) -> NoReturn:
    """Serves as a follower until the leader goes, and then ends the process. An error is sent to
    the leader, which reports it to the user. An `external` rank was not started by the leader, so
    it finds the model for itself, and the leader checks that it is the same."""
    logging.basicConfig(format=f"%(asctime)s rank{rank:<4} %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("baton").setLevel(logging.WARNING)
    gc.freeze()
    leader = Leader(rendezvous, rank)
    leader.heartbeat.lost.add_done_callback(lambda _: os._exit(0))  # A rank ends with its leader.
    try:
        with leader.heartbeat.guard():
            config = leader.steps.receive(startup.RankConfig)
            setup = startup.RankSetup(config, rank, gpu, own_snapshot=external)
            torch.set_num_threads(setup.plan.backend.torch_threads)
            startup.follow(leader, setup, policy(config.options.speculation))
    except RankLostError:
        os._exit(0)
    except SetupError as error:
        leader.heartbeat.report_failure(str(error))
    except torch.OutOfMemoryError:
        leader.heartbeat.report_failure(GPU_MEMORY_ADVICE)
    except Exception as error:
        log.exception("The rank failed")
        leader.heartbeat.report_failure(f"{error!r}.")
    os._exit(1)  # A normal exit would wait for any thread that is in a collective.


if __name__ == "__main__":
    number = int(sys.argv[1])
    try:
        follow(msgspec.json.decode(sys.stdin.read(), type=Rendezvous), number, gpu=number)
    except SetupError as problem:
        sys.exit(f"rank{number}: error: {problem}")
