"""Tries a request on one worker after another, a limited number of times."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from baton.router.affinity import Prefixes
from baton.router.fleet import Fleet
from baton.router.metrics import RouterMetrics
from baton.router.worker import (
    HandoffError,
    PromptDeclinedError,
    Worker,
    WorkerBusyError,
    WorkerChangedError,
    WorkerDownError,
    WorkerError,
    WorkerFaultError,
)
from baton.shared.http.admission import RETRY_SECONDS
from baton.shared.http.faults import drop_tracebacks
from baton.shared.protocol import routed
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = 0.1


class Retries:
    """The workers that one request has tried, and how often it may try again."""

    def __init__(
        self, fleet: Fleet, metrics: RouterMetrics, prompt: Prefixes | None = None
    ) -> None:
        self.avoided: dict[Worker, WorkerError] = {}
        self.fingerprint: str | None = None  # which every further decode worker must have
        self._fleet = fleet
        self._metrics = metrics
        self._prompt = prompt
        self._deaths = self._changes = 0
        self._prefiller: Worker | None = None  # of the current attempt
        self._failed_handoffs = 0

    def note_progress(self) -> None:
        """The client got tokens. A request that gets further each time is not what kills its
        workers, so the count of deaths starts again."""
        self._deaths = 0
        self.avoided.clear()

    def prefiller(self, fingerprint: str) -> Worker | None:
        """Returns a prefill worker for a task with that fingerprint. After failed hand-offs, the
        last try that a request has left goes to a decode worker alone."""
        fleet, failed = self._fleet, self._failed_handoffs
        if failed and failed >= fleet.options.max_retries:
            return None
        half = routed.kv_half(fingerprint)
        self._prefiller = fleet.pick("prefill", self._prompt, self.avoided, half)
        if not (self._prefiller or failed) and fleet.has("prefill"):
            self._metrics.handoffs_skipped.inc()
        return self._prefiller

    def note_transfer(self, prefiller: Worker, failure: str | None) -> None:
        """Notes how a KV transfer from `prefiller` went, as the decode worker has reported it."""
        if failure is None:
            prefiller.penalty.lift()
        else:
            kind = PromptDeclinedError if failure == routed.NO_LEASE else HandoffError
            self._note_failed_handoff(kind(prefiller, f"did not deliver the KV cache: {failure}"))

    async def run(self, attempt: Callable[[Worker], Awaitable[T]]) -> T:
        """Calls `attempt` with one decode worker after another, until it gives a result."""
        deadline = None
        while True:
            decoder = self._fleet.pick("decode", self._prompt, self.avoided, self.fingerprint)
            if decoder is None:
                deadline = deadline or time.monotonic() + self._fleet.options.worker_wait
                await self._wait(deadline)
                continue
            self._prefiller = None
            try:
                with decoder.claim():
                    return await attempt(decoder)
            except WorkerError as error:
                drop_tracebacks(error)
                self._note(error)
                if isinstance(error, WorkerDownError):
                    deadline = None

    def _note(self, error: WorkerError) -> None:
        self.avoided[error.worker] = error
        if isinstance(error, WorkerBusyError):
            return
        self._deaths += isinstance(error, WorkerDownError)
        if error.worker is self._prefiller:
            self._note_failed_handoff(error)
        else:
            log.warning("%s", error)
            self._changes += isinstance(error, WorkerChangedError)
            faults = self._faults()
            if (
                isinstance(error, WorkerFaultError)
                and len(faults) > self._fleet.options.max_retries
            ):
                raise error.answer
            if (
                isinstance(error, WorkerDownError)
                and self._deaths > self._fleet.options.max_retries
            ):
                message = f"{error} It is not tried again: {self._deaths} failed while they had it."
                raise ApiError(message, status=502)
        if not isinstance(error, PromptDeclinedError):
            self._metrics.failovers.inc()

    def _note_failed_handoff(self, error: WorkerError) -> None:
        log.warning("A hand-off failed. %s", error)
        self._failed_handoffs += 1
        self._metrics.handoff_failures.inc()
        if not isinstance(error, PromptDeclinedError):
            error.worker.penalty.impose(str(error))

    def _faults(self) -> list[WorkerFaultError]:
        """Returns the errors of their own with which decode workers have answered."""
        errors = (error for worker, error in self.avoided.items() if worker.role == "decode")
        return [error for error in errors if isinstance(error, WorkerFaultError)]

    async def _wait(self, deadline: float) -> None:
        """Waits a moment for a decode worker. It raises if those that answer are full or faulty, or
        if the time is up."""
        decoders = [worker for worker in self._fleet.workers if worker.role == "decode"]
        if any(isinstance(self.avoided.get(worker), WorkerBusyError) for worker in decoders):
            message = "Every decode worker's queue is full. Try again shortly."
            raise ApiError(message, status=429, retry_after=RETRY_SECONDS)
        if faults := self._faults():
            raise faults[-1].answer
        if time.monotonic() >= deadline and not any(map(self._will_serve, decoders)):
            reasons = "; ".join(f"{worker.url}: {self._reason(worker)}" for worker in decoders)
            raise ApiError(f"No decode worker can serve. {reasons}".strip(), status=503)
        await asyncio.sleep(POLL_SECONDS)
        self.avoided.clear()

    def _will_serve(self, worker: Worker) -> bool:
        """A change of weights is no outage, so --worker-wait does not limit the wait for one."""
        has_changed = isinstance(self.avoided.get(worker), WorkerChangedError)
        has_changed &= self._changes <= self._fleet.options.max_retries
        return self.fingerprint is None and worker.available and (worker.updating or has_changed)

    def _reason(self, worker: Worker) -> str:
        if not worker.healthy:
            return worker.problem
        if worker.draining:
            return "it is draining"
        if self.fingerprint not in (None, worker.status.fingerprint):
            return "it has another fingerprint than the worker that began the request"
        return "it failed"
