"""Tries a request on one worker after another, a limited number of times."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from prometheus_client import Counter

from baton.router.affinity import Prefixes
from baton.router.fleet import Fleet
from baton.router.worker import Worker, WorkerBusyError, WorkerDownError, WorkerError
from baton.shared.http.admission import RETRY_SECONDS
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")
POLL_SECONDS = 0.1


class Retries:
    """The workers that one request has tried, and how often it may try again."""

    def __init__(self, fleet: Fleet, failovers: Counter, prompt: Prefixes | None = None) -> None:
        self.avoided: dict[Worker, WorkerError] = {}
        self.fingerprint: str | None = (
            None  # Set once the client has tokens, for a worker to match.
        )
        self._fleet = fleet
        self._failovers = failovers
        self._prompt = prompt
        self._deaths = 0

    def note_progress(self, worker: Worker) -> None:
        """The client got tokens from `worker`. A request that gets further each time is not what
        kills its workers, so the count of deaths starts again."""
        self.fingerprint, self._deaths = worker.status.fingerprint, 0
        self.avoided.clear()

    def prefiller(self) -> Worker | None:
        return self._fleet.pick("prefill", self._prompt, self.avoided)

    async def run(self, attempt: Callable[[Worker], Awaitable[T]]) -> T:
        """Calls `attempt` with one decode worker after another, until it gives a result."""
        deadline = None
        while True:
            decoder = self._fleet.pick("decode", self._prompt, self.avoided, self.fingerprint)
            if decoder is None:
                deadline = deadline or time.monotonic() + self._fleet.options.worker_wait
                await self._wait(deadline)
                continue
            try:
                with decoder.claim():
                    return await attempt(decoder)
            except WorkerError as error:
                self._note(error)
                if isinstance(error, WorkerDownError):
                    deadline = None

    def _note(self, error: WorkerError) -> None:
        self.avoided[error.worker] = error
        if isinstance(error, WorkerBusyError):
            return
        log.warning("%s", error)
        self._deaths += isinstance(error, WorkerDownError)
        if self._deaths > self._fleet.options.max_retries:
            message = f"{error} It is not tried again: {self._deaths} failed while they had it."
            raise ApiError(message, status=502)
        self._failovers.inc()

    async def _wait(self, deadline: float) -> None:
        """Waits a moment for a decode worker, or raises if all are full or the time is up."""
        decoders = [worker for worker in self._fleet.workers if worker.role == "decode"]
        if any(isinstance(self.avoided.get(worker), WorkerBusyError) for worker in decoders):
            message = "Every decode worker's queue is full. Try again shortly."
            raise ApiError(message, status=429, retry_after=RETRY_SECONDS)
        if time.monotonic() >= deadline:
            reasons = "; ".join(f"{worker.url}: {self._reason(worker)}" for worker in decoders)
            raise ApiError(f"No decode worker can serve. {reasons}".strip(), status=503)
        await asyncio.sleep(POLL_SECONDS)
        self.avoided.clear()

    def _reason(self, worker: Worker) -> str:
        if not worker.healthy:
            return worker.problem
        if worker.draining:
            return "it is draining"
        return "it failed" if worker in self.avoided else "it has other weights or precision"
