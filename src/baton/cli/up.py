"""`baton up`: a router and its workers, started and ended together."""

import argparse
import shlex

from baton.cli import hang_flag, server_flags
from baton.cli.banner import announce
from baton.cli.router import FLAG_PREFIXES, define_routing, routing_words
from baton.flags import engine_flags, parsing
from baton.router.options import RouterOptions
from baton.router.worker import Role
from baton.shared.errors import SetupError
from baton.shared.http.server import http_url
from baton.shared.models.hub import locate_model
from baton.shared.models.launch import keeping_models
from baton.shared.options import CacheOptions
from baton.supervisor.supervisor import Supervisor

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
KV_ROLES: dict[Role, str] = {"prefill": "kv_producer", "decode": "kv_consumer"}
share = parsing.bounded(float, 0.01, 0.99)


def _define_own(parser: argparse.ArgumentParser) -> None:
    """Defines the flags that are not passed on to the workers."""
    server_flags.define(parser)
    # Workers come back, so giving up on one too soon does no harm.
    define_routing(parser, RouterOptions(health_timeout=5, worker_wait=120))
    add = parser.add_argument_group("workers").add_argument
    for role in KV_ROLES:
        add(f"--{role}", type=parsing.count, default=1, metavar="N", help=f"{role} workers")
        add(f"--{role}-args", default="", metavar="FLAGS", help=f"for the {role} workers alone")
    add(
        "--decode-share",
        type=share,
        metavar="SHARE",
        help="of the cores, while prefill has work too (default: half at most)",
    )


def define(parser: argparse.ArgumentParser) -> None:
    _define_own(parser)
    hang_flag.define(parser)
    engine_flags.define(parser)
    parser.set_defaults(run=run)


def _worker_words(arguments: argparse.Namespace, role: Role) -> list[str]:
    """Returns a worker's flags: those for all workers, then its role, then those for that role."""
    own = parsing.Parser(add_help=False)
    _define_own(own)
    words = own.parse_known_args(arguments.words)[1]
    words += [f"--model={engine_flags.model_name(arguments, DEFAULT_MODEL)}"]
    # With both roles a worker can be switched, but a given kv_port is one worker's alone.
    has_port = "kv_port" in (arguments.kv_transfer_config or {})
    words += [f"--kv-transfer-config.kv_role={KV_ROLES[role] if has_port else 'kv_both'}"]
    if not arguments.workers_on_host:
        words += [f"--workers-on-host={arguments.prefill + arguments.decode}"]
    if arguments.device == "cuda" and not arguments.gpu_memory_utilization:
        part = CacheOptions.memory_fraction / (arguments.prefill + arguments.decode)
        words += [f"--gpu-memory-utilization={part}"]
    try:
        words += shlex.split(getattr(arguments, f"{role}_args"))
    except ValueError as error:
        raise SetupError(f"--{role}-args: {error}.") from None
    return parsing.normalize(words)


def _checked(words: list[str], role: Role) -> engine_flags.WorkerOptions:
    parser = parsing.Parser(prog=f"baton up --{role}-args")
    hang_flag.define(parser)
    engine_flags.define(parser)
    options = engine_flags.worker_options(parser.parse_args(words))
    if options.parallel.launcher == "external_launcher":
        raise SetupError("external_launcher starts one worker's ranks. Use it with baton serve.")
    return options


def obstacle_to_sharing(options: engine_flags.WorkerOptions) -> str | None:
    """Names the option that keeps a worker from sharing the cores, if there is one. Ranks, for
    example, wait for each other in every layer, so they cannot give up cores at any moment."""
    obstacles = {
        "--threads": options.model.threads is not None,
        "--device cuda": options.model.device != "cpu",
        f"--kernels {options.model.kernels}": options.model.kernels in ("torch", "triton"),
        "--numa-bind-nodes": bool(options.parallel.numa_nodes),
        "more than one rank": options.parallel.layout.ranks > 1,
    }
    return next((name for name, found in obstacles.items() if found), None)


def run(arguments: argparse.Namespace) -> None:
    words = {role: _worker_words(arguments, role) for role in KV_ROLES}
    options = {role: _checked(words[role], role) for role in KV_ROLES}
    obstacle = next(filter(None, map(obstacle_to_sharing, options.values())), None)
    if obstacle and arguments.decode_share:
        raise SetupError(f"--decode-share divides the cores, which {obstacle} rules out.")
    front, http = server_flags.listener(arguments), server_flags.http_options(arguments)
    host, port = front.getsockname()[:2]
    url = http_url(host, port, secure=bool(http.tls))
    for worker in options.values():  # A wrong name is then one error, not one for each worker.
        locate_model(worker.model, weights=False)
    shared = server_flags.shared_words(arguments)
    keys = server_flags.key_variables(http.access)
    with keeping_models(), Supervisor(keys, arguments.hang_timeout) as supervisor:
        if not obstacle:
            workers = arguments.prefill + arguments.decode
            supervisor.share_cores(workers, arguments.decode_share)
        router_words = ["router", *shared, *routing_words(arguments)]
        router_words += server_flags.front_words(arguments)
        router_words += [f"--model-label={options['decode'].names[0]}"]
        for role, kind in FLAG_PREFIXES.items():
            count = getattr(arguments, role)
            ports = supervisor.start_workers(role, count, ["serve", *words[role], *shared])
            router_words += [f"--{kind}-ports", *map(str, ports)]
        supervisor.start_router(router_words, front, has_tls=bool(http.tls))
        supervisor.wait_until_ready()
        announce(url, options["decode"].names[0], bool(http.access.api_keys), has_page=True)
        supervisor.supervise()
