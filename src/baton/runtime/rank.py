"""The program of a worker's other ranks. Usage: python -m baton.runtime.rank RANK <invitation"""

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
from baton.shared.parallel.launchers import Invitation

log = logging.getLogger(__name__)


def follow(invitation: Invitation, rank: int, gpu: int) -> NoReturn:
    """The leader does the talking, so all that a follower has to say goes to it."""
    logging.basicConfig(format=f"%(asctime)s rank{rank:<4} %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("baton").setLevel(logging.WARNING)
    gc.freeze()
    leader = Leader(invitation, rank)
    try:
        with leader.lifeline.guard():
            brief = leader.steps.receive(startup.Brief)
            startup.follow(leader, brief, rank, gpu, policy(brief.options.speculation))
    except SetupError as error:
        leader.lifeline.last_words(str(error))
    except torch.OutOfMemoryError:
        leader.lifeline.last_words(GPU_MEMORY_ADVICE)
    except Exception as error:
        log.exception("The rank failed")
        leader.lifeline.last_words(f"{error!r}.")
    os._exit(1)  # Another thread may be waiting in a collective.


if __name__ == "__main__":
    number = int(sys.argv[1])
    try:
        follow(msgspec.json.decode(sys.stdin.read(), type=Invitation), number, gpu=number)
    except SetupError as problem:
        sys.exit(f"rank{number}: error: {problem}")
