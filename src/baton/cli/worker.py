"""Puts a worker together: an engine, its roles and its routes."""

import asyncio
import gc
import os
import socket
import threading

import torch

from baton.cli.banner import announce
from baton.decode.role import DecodeRole
from baton.flags.engine_flags import WorkerOptions
from baton.prefill.role import PrefillRole
from baton.runtime.engine import running_engine
from baton.runtime.policy import GPU_MEMORY_ADVICE
from baton.shared.engine.engine import Engine
from baton.shared.errors import SetupError
from baton.shared.http.admission import Admission
from baton.shared.http.server import HttpOptions, http_url, serve
from baton.shared.models.loader import ModelPlan
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.parallel.layout import RankInfo
from baton.shared.server.api import WorkerApi
from baton.shared.server.generation import Generation
from baton.shared.server.planning import Planner
from baton.shared.server.prompts import Prompts
from baton.shared.server.roles import Roles
from baton.shared.server.served import ServedModel
from baton.supervisor import child

GRACE_SECONDS = 1  # How long a worker that has lost a rank keeps answering, with a 503.


def run_worker(options: WorkerOptions, listener: socket.socket, http: HttpOptions) -> None:
    plan = ModelPlan(options.model, RankInfo(options.parallel.layout))
    prompts = Prompts(plan.checkpoint.folder, plan.full_decoder.vocabulary, options.prompts)
    planner = Planner(plan.checkpoint.folder, prompts, options.prompts)
    torch.set_num_threads(plan.backend.torch_threads)
    try:
        with running_engine(plan, options) as engine:
            torch.set_num_threads(engine.model.backend.torch_threads)  # Ranks divide the cores.
            _share_cores(engine)
            asyncio.run(_serve(engine, prompts, planner, options, listener, http))
    except torch.OutOfMemoryError:
        raise SetupError(GPU_MEMORY_ADVICE) from None


def _share_cores(engine: Engine) -> None:
    backend = engine.model.backend
    if isinstance(backend, NativeBackend) and (share := child.inherited_cores()):
        backend.share_cores(share)
        engine.cores = share


async def _run_engine(engine: Engine) -> None:
    """Runs the engine. If it loses a rank, the process exits once the clients have been told."""
    try:
        await engine.run()
    except RankLostError:
        threading.Timer(GRACE_SECONDS, os._exit, [1]).start()
        await asyncio.Future()


async def _serve(
    engine: Engine,
    prompts: Prompts,
    planner: Planner,
    options: WorkerOptions,
    listener: socket.socket,
    http: HttpOptions,
) -> None:
    transfer, (host, port) = options.transfer, listener.getsockname()[:2]
    producer = PrefillRole(engine, transfer, host) if transfer and transfer.produces else None
    consumer = DecodeRole(engine, transfer) if transfer and transfer.consumes else None
    served = ServedModel(options.names, options.model.model, planner.defaults.sampling)
    limit = options.limits.sequences * options.parallel.layout.dp + options.max_queued
    admission = Admission(limit, lambda: bool(producer and producer.has_leases()))
    generation = Generation(
        engine, prompts, planner, Roles(producer, consumer), served, admission, http.send_timeout
    )
    api = WorkerApi(generation, os.getpid() if child.is_child() else None)
    gc.freeze()  # A full collection over torch's objects would stall every stream.
    if not child.is_child():
        announce(http_url(host, port), served.names[0], bool(http.api_key))
    exporters = [producer.exporter.run()] if producer else []
    await serve(api.routes(), admission, http, listener, _run_engine(engine), *exporters)
