"""The flags that spread a worker over several ranks, under vLLM's names."""

import argparse
import logging
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.options import Balancing, ParallelOptions
from baton.shared.parallel import numa
from baton.shared.parallel.layout import ParallelLayout

log = logging.getLogger(__name__)

MOST_RANKS = 1024
EXCHANGES = "all_gather", "high_throughput", "low_latency"
COUNTERPARTS = {
    "allgather_reducescatter": "all_gather",
    "naive": "all_gather",
    "deepep_high_throughput": "high_throughput",
    "deepep_low_latency": "low_latency",
}

Steps = Annotated[int, Meta(ge=1, le=1_000_000)]


class _BalancerConfig(Struct, forbid_unknown_fields=True):
    window_size: Steps = Balancing.window
    step_interval: Steps = Balancing.interval
    num_redundant_experts: Annotated[int, Meta(ge=0, le=65536)] = 0
    background: bool = field(name="async", default=False)
    use_async: bool = False
    log_balancedness: bool = False


class _AdditionalConfig(Struct, forbid_unknown_fields=True):
    expert_tensor_parallel_size: Annotated[int, Meta(ge=1, le=MOST_RANKS)] | None = None
    ascend_scheduler_config: Annotated[dict[str, Any], Meta(max_length=0)] | None = None


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("parallelism").add_argument
    size = parsing.bounded(int, 1, MOST_RANKS)
    add(
        "--tensor-parallel-size",
        "-tp",
        type=lambda text: text if text == "auto" else size(text),
        default=1,
        help="ranks in a replica, or auto for one on each NUMA node",
    )
    add("--data-parallel-size", "-dp", type=size, default=1, help="replicas of attention")
    add("--data-parallel-size-local", "-dpl", type=int, help="if given, it must equal -dp")
    add("--enable-expert-parallel", "-ep", **parsing.SWITCH, help="give ranks whole experts")
    add("--additional-config", action=parsing.JsonFlag, help="JSON: expert_tensor_parallel_size")
    add("--all2all-backend", choices=[*EXCHANGES, *COUNTERPARTS], help="(default: by the step)")
    add("--enable-eplb", **parsing.SWITCH, help="move experts to even out the ranks' loads")
    add("--eplb-config", action=parsing.JsonFlag, help="JSON with the balancer's settings")
    add("--distributed-executor-backend", choices=["mp", "ray", "external_launcher"], default="mp")
    add("--disable-custom-all-reduce", **parsing.SWITCH, help="share no memory between ranks")
    add(
        "--numa-bind",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="bind ranks to NUMA nodes",
    )
    add("--numa-bind-nodes", nargs="+", type=int, metavar="NODE", help="one for each local rank")


def _tensor_parallel_size(given: argparse.Namespace) -> int:
    if given.tensor_parallel_size != "auto":
        return int(given.tensor_parallel_size)
    if given.device == "cuda":
        raise SetupError("-tp auto counts NUMA nodes. With --device cuda, give the number of GPUs.")
    return numa.node_count()


def parallel_options(given: argparse.Namespace) -> ParallelOptions:
    tp, dp = _tensor_parallel_size(given), given.data_parallel_size
    if tp * dp > MOST_RANKS:
        raise SetupError(
            f"-tp times -dp is {tp * dp}, but a worker has {MOST_RANKS} ranks at most."
        )
    if given.data_parallel_size_local not in (None, dp):
        raise SetupError(
            "--data-parallel-size-local must equal -dp. A worker spans hosts only with "
            "--distributed-executor-backend ray or external_launcher."
        )
    extra = parsing.typed(given.additional_config or {}, _AdditionalConfig, "--additional-config")
    etp = extra.expert_tensor_parallel_size or (1 if given.enable_expert_parallel else tp * dp)
    if etp != tp * dp and not given.enable_expert_parallel:
        raise SetupError(f"expert_tensor_parallel_size {etp} needs --enable-expert-parallel.")
    if given.eplb_config and not given.enable_eplb:
        raise SetupError("--eplb-config needs --enable-eplb.")
    if given.enable_eplb and etp == tp * dp:
        raise SetupError(
            "--enable-eplb moves experts between groups of ranks, but there is only one. Give "
            "--enable-expert-parallel, and more ranks than expert_tensor_parallel_size."
        )
    if given.numa_bind_nodes and not given.numa_bind:
        raise SetupError("--numa-bind-nodes cannot go with --no-numa-bind.")
    config = parsing.typed(given.eplb_config or {}, _BalancerConfig, "--eplb-config")
    background = config.background or config.use_async
    balancing = Balancing(
        config.window_size, config.step_interval, background, config.log_balancedness
    )
    return ParallelOptions(
        layout=ParallelLayout(tp, dp, etp, config.num_redundant_experts),
        exchange=COUNTERPARTS.get(given.all2all_backend, given.all2all_backend),
        balancing=balancing if given.enable_eplb else None,
        launcher=given.distributed_executor_backend or "mp",
        shared_memory=not given.disable_custom_all_reduce,
        numa_bind=given.numa_bind,
        numa_nodes=tuple(given.numa_bind_nodes or ()),
    )


def log_mappings(given: argparse.Namespace) -> None:
    alone = _tensor_parallel_size(given) * given.data_parallel_size == 1
    if alone and (given.all2all_backend or given.enable_expert_parallel):
        log.info("With one rank, all experts are local and no tokens are exchanged")
    elif exchange := COUNTERPARTS.get(given.all2all_backend):
        log.info("%s maps to the %s exchange", given.all2all_backend, exchange)
    if alone and given.distributed_executor_backend not in (None, "mp"):
        log.info("With one rank, --distributed-executor-backend has nothing to start")
    if "ascend_scheduler_config" in (given.additional_config or {}):
        log.info("An empty ascend_scheduler_config maps to the default scheduler")
