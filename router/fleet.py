"""The workers behind the router: their health, and which one gets a request."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
from collections.abc import Collection, Container
from typing import Any

import aiohttp

from baton.router import fingerprints
from baton.router.affinity import Prefixes, SeenPrefixes
from baton.router.health import SILENT, UnhealthyError, status_of
from baton.router.options import RouterOptions
from baton.router.penalty import Penalty
from baton.router.worker import UNHEARD, Role, Worker

log = logging.getLogger(__name__)

MOST_WORKERS = 4096
HEALTHY_INTERVAL = 0.5
UNHEALTHY_INTERVAL = 0.1
FETCH_TIMEOUT = aiohttp.ClientTimeout(total=3)
# A worker's load is its number of requests plus this. One that has seen a whole prompt is chosen
# until its load is twice that of one that has not.
IDLE_LOAD = 4


class Fleet:
    def __init__(
        self, session: aiohttp.ClientSession, probes: aiohttp.ClientSession, options: RouterOptions
    ) -> None:
        """Health checks use `probes`. Its connections are never taken by requests, so a check does
        not wait in a worker's backlog behind a crowd of them."""
        self.session = session
        self._probes = probes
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

    def has(self, role: Role) -> bool:
        return any(worker.role == role for worker in self.workers)

    def available(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers if worker.role == role and worker.available]

    def pick(
        self,
        role: Role,
        prompt: Prefixes | None,
        excluding: Container[Worker],
        fingerprint: str | None = None,
    ) -> Worker | None:
        """Returns the least loaded worker whose fingerprint begins with `fingerprint`. Having seen
        the prompt counts as less load. A tie goes to the worker that was chosen longest ago, so
        that new prompts spread over the caches."""

        def cost(worker: Worker) -> tuple[float, int]:
            if self.options.policy == "round_robin":
                return 0, worker.last_chosen
            known = worker.seen.share_of(prompt) if prompt else 0
            return (worker.requests + IDLE_LOAD) * (1 - known / 2), worker.last_chosen

        def fits(worker: Worker) -> bool:
            alike = worker.status.fingerprint.startswith(fingerprint or "")
            # An updating worker gets no new generation, except for one that is failing over.
            is_open = not (worker.updating and prompt) or (role == "decode" and bool(fingerprint))
            return alike and is_open and worker.has_room and worker not in excluding

        chosen = min(filter(fits, self.available(role)), key=cost, default=None)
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
            await self.probe(worker)
            await asyncio.sleep(UNHEALTHY_INTERVAL)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEALTHY_INTERVAL if worker.healthy else 0):
                    await worker.suspected.wait()

    async def probe(self, worker: Worker) -> None:
        """Checks a worker's health and fingerprint, and notes the outcome in `worker`."""
        try:
            async with worker.probing:  # Or an older answer could overtake a newer one.
                status = await status_of(self._probes, worker, self.options.health_timeout)
        except UnhealthyError as error:
            # A worker that has never answered, but accepts the connection, is still loading.
            if worker.healthy or (worker.problem == UNHEARD and str(error) != SILENT):
                log.warning("The %s worker at %s is down: %s", worker.role, worker.url, error)
            return worker.mark_down(str(error))
        if status.instance != worker.status.instance:
            worker.seen, worker.penalty, worker.fault = SeenPrefixes(), Penalty(), ""
        is_news = not worker.healthy or status.instance != worker.status.instance
        worker.status = status
        if is_news:
            self._accept_or_refuse(worker)

    def objection(self, worker: Worker, role: Role) -> str | None:
        """Says why --require-same-fingerprint rules out `worker` in that role, if it does."""
        strict = self.options.require_same_fingerprint
        return fingerprints.objection(worker, role, self.workers) if strict else None

    def describe(self, workers: Collection[Worker]) -> list[dict[str, Any]]:
        """Returns the entries of /workers."""
        differences = fingerprints.differences(workers, self.workers)
        return [worker.describe() | {"differs_in": differences[worker]} for worker in workers]

    def _accept_or_refuse(self, worker: Worker) -> None:
        """Checks the fingerprint of a worker that has just come up, or has changed."""
        role, url = worker.role, worker.url
        if objection := self.objection(worker, role):
            if not worker.refused:
                log.warning("The %s worker at %s is refused: %s", role, url, objection)
            return worker.mark_down(objection, refused=True)
        log.info("The %s worker at %s is up", role, url)
        fingerprints.warn_if_changed(worker)
        worker.healthy, worker.refused, worker.accepted = True, False, worker.status
        fingerprints.warn_if_unlike(worker, self.workers)
        if role == "decode" and not worker.status.consumes and self.has("prefill"):
            log.warning(
                "The decode worker at %s computes every prompt itself, because its "
                "--kv-transfer-config has neither the kv_role kv_consumer nor kv_both.",
                url,
            )
