"""The prefill role: it computes a prompt and lends its KV cache to a decode worker."""

import asyncio
import contextlib
from collections.abc import Iterator

from baton.prefill.export import Exporter
from baton.prefill.leases import Lease, Leases
from baton.shared.engine.engine import Engine
from baton.shared.engine.sequence_group import SequenceGroup
from baton.shared.options import TransferOptions


class PrefillRole:
    def __init__(self, engine: Engine, options: TransferOptions, host: str) -> None:
        self._leases = Leases(engine, options.lease_seconds)
        self.exporter = Exporter(engine, self._leases, host, options)
        self._port = options.public_port or self.exporter.port

    def prefill(self, group: SequenceGroup, host: str) -> None:
        """For an outside proxy. The lease opens once the prompt is ready, and its time starts when
        the whole request has been answered."""
        Lease(self._leases, group, host, self._port).start()

    @contextlib.contextmanager
    def promise(self, group: SequenceGroup, host: str) -> Iterator[asyncio.Event]:
        """For Baton's router. Decode asks for the prompt once it has reserved its own blocks. So a
        prompt never takes blocks here that it cannot pass on, and two full pools cannot wait for
        each other."""
        lease = Lease(self._leases, group, host, self._port)
        self._leases.open(lease)
        self._leases.renew(lease.name)
        try:
            yield lease.ended
        finally:
            self._leases.end(lease.name)

    def end_lease(self, lease: str) -> None:
        self._leases.end(lease)

    def end_leases(self) -> None:
        """Their decode workers then compute the prompts, with the weights that they have."""
        self._leases.end_all()

    def has_leases(self) -> bool:
        return len(self._leases) > 0
