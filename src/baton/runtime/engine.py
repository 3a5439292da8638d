"""Starts a worker's ranks, in the way that its flags ask for."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from baton.flags.engine_flags import WorkerOptions
from baton.runtime import rank
from baton.runtime.policy import policy
from baton.shared.engine import startup
from baton.shared.engine.engine import Engine
from baton.shared.engine.metrics import Metrics
from baton.shared.errors import SetupError
from baton.shared.machine import allowed_cores
from baton.shared.models.loader import ModelPlan
from baton.shared.parallel import numa
from baton.shared.parallel.followers import Followers
from baton.shared.parallel.launchers import ExternalLauncher, LocalProcesses, RankLauncher

log = logging.getLogger(__name__)


@contextlib.contextmanager
def running_engine(plan: ModelPlan, options: WorkerOptions) -> Iterator[Engine]:
    """Starts the ranks and yields their engine. However the block ends, it ends them all."""
    ranks, roles = options.parallel.layout.ranks, policy(options.speculation)
    with contextlib.ExitStack() as stack:
        if ranks == 1:
            executor = startup.start_alone(plan, options.cache, options.limits.tokens, roles)
        else:
            log.info("Starting %d ranks", ranks)
            launcher = stack.enter_context(contextlib.closing(_launcher(options)))
            followers = Followers(launcher, ranks)
            stack.callback(followers.close)
            executor = startup.lead(plan, _rank_options(options), options.cache, roles, followers)
        engine = Engine(executor, options.cache, options.limits, Metrics(options.names[0]))
        yield stack.enter_context(contextlib.closing(engine))


def place_lone_rank(options: WorkerOptions) -> None:
    """Binds a worker of one rank to its NUMA node, if it was given one. Call it before planning the
    model, because a plan counts the cores."""
    if options.parallel.numa_nodes:
        numa.bind(*numa.place([allowed_cores()], options.parallel.numa_nodes))
    elif options.model.device == "cpu" and (nodes := numa.node_count()) > 1:
        log.info("These cores lie on %d NUMA nodes. -tp auto gives each a rank of its own", nodes)


def follow_external_leader(options: WorkerOptions) -> None:
    launcher = ExternalLauncher(options.parallel.layout.ranks)
    rendezvous = launcher.rendezvous()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # All ranks get it, and the leader is to drain.
    rank.follow(rendezvous, launcher.rank, launcher.gpu, external=True)


def _rank_options(options: WorkerOptions) -> startup.RankOptions:
    model = options.model
    if Path(model.model).is_dir():  # A Ray actor has another working directory.
        model = replace(model, model=str(Path(model.model).absolute()))
    return startup.RankOptions(model, options.parallel, options.speculation, options.limits.tokens)


def _launcher(options: WorkerOptions) -> RankLauncher:
    ranks, model = options.parallel.layout.ranks, options.model
    if options.parallel.launcher == "external_launcher":
        return ExternalLauncher(ranks)
    if options.parallel.launcher == "mp":
        return LocalProcesses(rank.__name__, ranks)
    try:
        from baton.shared.parallel.ray_actors import RayActors
    except ImportError:
        raise SetupError("Ray is not installed. Install Baton with its extra: '.[ray]'.") from None
    return RayActors(rank.__name__, ranks, model.threads or 1, model.device == "cuda")
