"""Puts a worker together: an engine, its roles and its routes."""

import asyncio
import os
import socket
import threading

from baton.cli.banner import announce
from baton.decode.role import DecodeRole
from baton.flags.engine_flags import WorkerOptions
from baton.prefill.role import PrefillRole
from baton.runtime.core import running_core
from baton.shared.engine.engine import Engine
from baton.shared.engine.watchdog import StepHungError
from baton.shared.generation.core import Core
from baton.shared.http import event_loop
from baton.shared.http.admission import Admission
from baton.shared.http.control_api import ControlApi
from baton.shared.http.server import HttpOptions, http_url, serve
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.protocol.health import HANG_TIMEOUT
from baton.shared.worker.generation_api import GenerationApi
from baton.shared.worker.responder import Responder
from baton.shared.worker.roles import Roles
from baton.shared.worker.staging_api import StagingApi
from baton.shared.worker.status_api import StatusApi
from baton.shared.worker.tokenizer_api import TokenizerApi
from baton.supervisor import child

GRACE_SECONDS = 1  # How long a worker that has lost a rank keeps answering, with a 503.


def run_worker(
    options: WorkerOptions,
    listener: socket.socket,
    http: HttpOptions,
    hang_timeout: float = HANG_TIMEOUT,
) -> None:
    with running_core(options, child.name()) as core:
        core.engine.watch_steps(hang_timeout)
        _share_cores(core.engine)
        event_loop.run(_serve(core, options, listener, http))


def _share_cores(engine: Engine) -> None:
    backend = engine.model.backend
    if isinstance(backend, NativeBackend) and (share := child.inherited_cores()):
        backend.share_cores(share)
        engine.cores = share


async def _run_engine(engine: Engine) -> None:
    """Runs the engine. If it loses a rank or a step hangs, the process exits once the clients have
    been told."""
    try:
        await engine.run()
    except (RankLostError, StepHungError):
        threading.Timer(GRACE_SECONDS, os._exit, [1]).start()
        await asyncio.Future()


async def _serve(
    core: Core, options: WorkerOptions, listener: socket.socket, http: HttpOptions
) -> None:
    await core.text.grammars.load()  # It holds the GIL for long, so nobody may be served yet.
    engine, transfer, (host, port) = core.engine, options.transfer, listener.getsockname()[:2]
    producer = PrefillRole(engine, transfer, host) if transfer and transfer.produces else None
    consumer = DecodeRole(engine, transfer) if transfer and transfer.consumes else None
    roles = Roles(producer, consumer)
    limit = options.limits.sequences * options.parallel.layout.dp + options.max_queued
    admission = Admission(limit, lambda: bool(producer and producer.has_leases()))
    responder = Responder(core, roles, http)
    pid = os.getpid() if child.is_child() else None
    routes = [
        *GenerationApi(core, roles, admission, responder, http.send_timeout).routes(),
        *TokenizerApi(core, admission, http.send_timeout).routes(),
        *StatusApi(core, roles, admission, pid).routes(),
        *ControlApi(core.control).routes(),
        *StagingApi(core.control).routes(),
    ]
    if producer:
        core.control.before_switch.append(producer.end_leases)
    if not child.is_child():
        url = http_url(host, port, secure=bool(http.tls))
        announce(url, core.identity.names[0], bool(http.access.api_keys))
    exporters = [producer.exporter.run()] if producer else []
    services = _run_engine(engine), *exporters
    await serve(routes, admission, http, listener, *services, registry=engine.metrics.registry)
