"""Puts a worker together: an engine, its roles and its routes."""

import gc
import socket

import torch

from baton.assembly import policy
from baton.cli import child
from baton.cli.banner import announce
from baton.cli.engine_flags import WorkerOptions
from baton.decode.role import DecodeRole
from baton.prefill.role import PrefillRole
from baton.shared.engine.engine import Engine
from baton.shared.engine.metrics import Metrics
from baton.shared.errors import SetupError
from baton.shared.models.loader import ModelPlan
from baton.shared.server.api import ServedModel, WorkerApi
from baton.shared.server.http import HttpOptions, http_url, serve
from baton.shared.server.prompts import Prompts
from baton.shared.server.roles import Roles


class Worker:
    def __init__(self, options: WorkerOptions) -> None:
        plan = ModelPlan(options.model)
        self._options = options
        self._prompts = Prompts(plan.checkpoint.folder, plan.outline.vocabulary, options.prompts)
        try:
            self._engine = Engine(
                plan,
                options.cache,
                options.limits,
                Metrics(options.names[0]),
                policy(options.speculation),
            )
        except torch.OutOfMemoryError:
            message = "The GPU has too little free memory. Lower --gpu-memory-utilization."
            raise SetupError(message) from None

    async def serve(self, listener: socket.socket, http: HttpOptions) -> None:
        engine, transfer = self._engine, self._options.transfer
        host, port = listener.getsockname()[:2]
        producer = PrefillRole(engine, transfer, host) if transfer and transfer.produces else None
        consumer = DecodeRole(engine, transfer) if transfer and transfer.consumes else None
        served = ServedModel(self._options.names, self._options.model.model)
        api = WorkerApi(engine, self._prompts, Roles(producer, consumer), served, http)
        gc.freeze()  # A full collection over torch's objects would stall every stream.
        if not child.is_child():
            announce(http_url(host, port), served.names[0], bool(http.api_key))
        exporters = [producer.exporter.run()] if producer else []
        await serve(api.app(), listener, engine.run(), *exporters)
