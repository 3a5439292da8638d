"""The prefill role."""

import asyncio
import contextlib
from collections.abc import Iterator

from baton.prefill.export import Exporter
from baton.prefill.leases import Lease, Leases
from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.options import TransferOptions
from baton.shared.protocol.handoff import Ticket


class PrefillRole:
    def __init__(self, engine: Engine, options: TransferOptions, host: str) -> None:
        self._engine = engine
        self._leases = Leases(engine, options.lease_seconds)
        self.exporter = Exporter(engine, self._leases, host, options)
        self._port = options.public_port or self.exporter.port

    async def prefill(self, job: Job, host: str) -> None:
        lease = Lease(self._engine, job, on_ready=lambda: self._open(lease, job, host))
        lease.start()

    @contextlib.contextmanager
    def promise(self, job: Job, host: str) -> Iterator[asyncio.Event]:
        """Decode asks once it has reserved its own blocks. So a prompt never takes blocks here
        that it cannot pass on, and two full pools cannot wait for each other."""
        lease = Lease(self._engine, job)
        self._open(lease, job, host)
        try:
            yield lease.ended
        finally:
            self._leases.end(lease.name)

    def _open(self, lease: Lease, job: Job, host: str) -> None:
        self._leases.open(lease)
        job.ticket = Ticket(host, self._port, lease.name)

    def end_lease(self, lease: str) -> None:
        self._leases.end(lease)

    def has_leases(self) -> bool:
        return len(self._leases) > 0
