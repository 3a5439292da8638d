"""The prefill role."""

import secrets

from baton.prefill.export import Exporter
from baton.prefill.leases import Leases
from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.kv.pool import BlockTable
from baton.shared.options import TransferOptions
from baton.shared.protocol.handoff import PrefillOrder, Ticket


class PrefillRole:
    def __init__(self, engine: Engine, options: TransferOptions, host: str) -> None:
        self._engine = engine
        self._leases = Leases(engine, options.lease_seconds)
        self.exporter = Exporter(engine, self._leases, host, options.port)

    async def prefill(self, job: Job, order: PrefillOrder, host: str) -> None:
        sequence = job.new_sequence()

        def lend(table: BlockTable) -> None:
            lease = order.lease or secrets.token_hex(16)
            self._leases.open(
                lease, table.share(0, len(job.prompt)), len(job.prompt), job.prompt_hash
            )
            job.ticket = Ticket(host, self.exporter.port, lease, job.cached_tokens)

        sequence.on_prefilled = lend
        self._engine.submit(sequence)

    def end_lease(self, lease: str) -> None:
        self._leases.end(lease)
