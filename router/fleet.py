"""The workers behind the router: their health, and which one gets a request."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
from collections.abc import Container

import aiohttp
import msgspec

from baton.router.affinity import Prefixes, SeenPrefixes
from baton.router.options import RouterOptions
from baton.router.worker import UNHEARD, Role, Worker
from baton.shared.protocol.routed import STATUS_HEADER, Status

log = logging.getLogger(__name__)

HEALTHY_INTERVAL = 0.5
UNHEALTHY_INTERVAL = 0.1
FETCH_TIMEOUT = aiohttp.ClientTimeout(total=3)
# A worker's load is its number of requests plus this. One that has seen a whole prompt is chosen
# until its load is twice that of one that has not.
IDLE_LOAD = 4


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, options: RouterOptions) -> None:
        self.session = session
        self.options = options
        self.workers: dict[Worker, asyncio.Task[None]] = {}  # each with the task that probes it
        self._choices = itertools.count(1)

    def add(self, worker: Worker) -> None:
        outside_any_request = contextvars.Context()
        self.workers[worker] = asyncio.create_task(self._watch(worker), context=outside_any_request)

    def remove(self, worker: Worker) -> None:
        """Takes a worker out of the fleet. Its requests move to other workers."""
        self.workers.pop(worker).cancel()
        worker.removed = True
        worker.interrupt()

    def available(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == role and worker.available]

    def pick(
        self,
        role: Role,
        prompt: Prefixes | None,
        excluding: Container[Worker],
        fingerprint: str | None = None,
    ) -> Worker | None:
        """The least loaded worker, with a discount for having seen the prompt. A tie goes to the
        one that was chosen longest ago, so that new prompts spread over the caches."""

        def cost(worker: Worker) -> tuple[float, int]:
            if self.options.policy == "round_robin":
                return 0, worker.last_chosen
            known = worker.seen.share_of(prompt) if prompt else 0
            return (worker.requests + IDLE_LOAD) * (1 - known / 2), worker.last_chosen

        alike = (w for w in self.available(role) if fingerprint in (None, w.status.fingerprint))
        chosen = min((w for w in alike if w not in excluding), key=cost, default=None)
        if chosen and prompt:
            chosen.last_chosen = next(self._choices)
            chosen.seen.add(prompt)
        return chosen

    async def fetch(self, worker: Worker, path: str) -> str:
        """A worker's answer to a GET, for monitoring. It is empty if the worker gives none."""
        try:
            async with self.session.get(
                worker.url + path, timeout=FETCH_TIMEOUT, allow_redirects=False
            ) as reply:
                return await reply.text(errors="replace") if reply.ok else ""
        except (aiohttp.ClientError, TimeoutError):
            return ""

    async def _watch(self, worker: Worker) -> None:
        while True:
            worker.suspected.clear()
            await self._probe(worker)
            await asyncio.sleep(UNHEALTHY_INTERVAL)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEALTHY_INTERVAL if worker.healthy else 0):
                    await worker.suspected.wait()

    async def _probe(self, worker: Worker) -> None:
        """Asks for the list of models, which unlike /health also shows that the API key fits."""
        timeout = aiohttp.ClientTimeout(total=self.options.health_timeout, ceil_threshold=1e9)
        try:
            url = f"{worker.url}/v1/models"
            async with self.session.get(url, timeout=timeout, allow_redirects=False) as reply:
                reply.raise_for_status()
                await reply.read()
            status = msgspec.json.decode(reply.headers.get(STATUS_HEADER, "{}"), type=Status)
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            before, worker.problem = worker.problem, str(error) or "it does not answer"
            # A worker that has never answered, but accepts the connection, is still loading.
            if worker.healthy or (before == UNHEARD and not isinstance(error, TimeoutError)):
                log.warning(
                    "The %s worker at %s is down: %s", worker.role, worker.url, worker.problem
                )
            worker.healthy = False
            worker.interrupt()
        else:
            if not worker.healthy:
                log.info("The %s worker at %s is up", worker.role, worker.url)
            if status.instance != worker.status.instance:
                worker.seen = SeenPrefixes()
            worker.healthy, worker.status = True, status
