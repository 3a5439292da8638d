"""The workers behind the router: their health, and which one gets a request."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

log = logging.getLogger(__name__)

Role = Literal["prefill", "decode"]

PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
HEALTHY_INTERVAL = 1.0
UNHEALTHY_INTERVAL = 0.1


class WorkerDownError(Exception):
    pass


@dataclass(eq=False)
class Worker:
    url: str
    role: Role
    pid: int | None = None
    healthy: bool = False
    problem: str = "it has not answered yet"
    max_model_len: int | None = None
    calls: set[asyncio.Timeout] = field(default_factory=set)

    def describe(self) -> dict[str, Any]:
        described = {"url": self.url, "role": self.role, "healthy": self.healthy}
        return described | ({"pid": self.pid} if self.pid else {})

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """Around any wait for this worker. A request may take long, so the wait has no deadline of
        its own: it ends when the worker fails a health check."""
        try:
            async with asyncio.timeout(None) as call:
                self.calls.add(call)
                try:
                    yield
                finally:
                    self.calls.discard(call)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WorkerDownError(f"The {self.role} worker at {self.url} failed.") from error


class Fleet:
    def __init__(self, workers: Sequence[Worker], session: aiohttp.ClientSession) -> None:
        self.workers = workers
        self.session = session

    def healthy(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == role and worker.healthy]

    def pick(self, role: Role, excluding: Collection[Worker] = ()) -> Worker | None:
        """The least busy."""
        candidates = (worker for worker in self.healthy(role) if worker not in excluding)
        return min(candidates, key=lambda worker: len(worker.calls), default=None)

    async def watch(self) -> None:
        await asyncio.gather(*map(self._watch, self.workers))

    async def _watch(self, worker: Worker) -> None:
        while True:
            await self._probe(worker)
            await asyncio.sleep(HEALTHY_INTERVAL if worker.healthy else UNHEALTHY_INTERVAL)

    async def _probe(self, worker: Worker) -> None:
        """The list of models also shows that the API key fits, and how long a request may be."""
        try:
            async with self.session.get(f"{worker.url}/v1/models", timeout=PROBE_TIMEOUT) as reply:
                reply.raise_for_status()
                worker.max_model_len = (await reply.json())["data"][0].get("max_model_len")
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            worker.problem = str(error) or "it does not answer"
            if worker.healthy:
                log.warning(
                    "The %s worker at %s is down: %s", worker.role, worker.url, worker.problem
                )
            worker.healthy = False
            for call in worker.calls:
                if not call.expired():
                    call.reschedule(0)
        else:
            if not worker.healthy:
                log.info("The %s worker at %s is up", worker.role, worker.url)
            worker.healthy = True
