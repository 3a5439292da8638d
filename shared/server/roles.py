"""A role is a policy for getting a request into the engine. A worker may have both, or neither."""

from dataclasses import dataclass
from typing import Protocol

from baton.shared.engine.job import Job
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.handoff import FIELD, PrefillOrder, Ticket


class Producer(Protocol):
    async def prefill(self, job: Job, order: PrefillOrder, host: str) -> None:
        """Computes the prompt and sets `job.ticket`. The caller reached this worker at `host`."""

    def end_lease(self, lease: str) -> None: ...


class Consumer(Protocol):
    async def decode(self, job: Job, ticket: Ticket) -> None:
        """Starts the job's samples from the KV cache that `ticket` names."""


@dataclass(frozen=True)
class Roles:
    producer: Producer | None = None
    consumer: Consumer | None = None

    def start(self, job: Job, handoff: PrefillOrder | Ticket | None, host: str) -> None:
        match handoff:
            case None:
                job.start(job.compute_here())
            case PrefillOrder() if self.producer:
                job.start(self.producer.prefill(job, handoff, host))
            case Ticket() if self.consumer:
                job.start(self.consumer.decode(job, handoff))
            case _:
                role = "kv_consumer" if isinstance(handoff, Ticket) else "kv_producer"
                raise ApiError(
                    f"{FIELD} needs a worker whose --kv-transfer-config has the kv_role {role} "
                    "or kv_both.",
                    FIELD,
                )
