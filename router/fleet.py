"""The workers behind the router: their health, and which one gets a request."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
from collections.abc import Container, Iterable
from typing import Any

import aiohttp
import msgspec

from baton.router.affinity import Prefixes, SeenPrefixes
from baton.router.calls import describe_error
from baton.router.likeness import Kind
from baton.router.options import RouterOptions
from baton.router.penalty import Penalty
from baton.router.worker import UNHEARD, Role, Worker
from baton.shared.protocol.routed import STATUS_HEADER, Status

log = logging.getLogger(__name__)

HEALTHY_INTERVAL = 0.5
UNHEALTHY_INTERVAL = 0.1
FETCH_TIMEOUT = aiohttp.ClientTimeout(total=3)
# A worker's load is its number of requests plus this. One that has seen a whole prompt is chosen
# until its load is twice that of one that has not.
IDLE_LOAD = 4
_SILENT = "it does not answer"


class _UnhealthyError(Exception):
    """A worker has failed a health check. The message says how."""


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
        """The least loaded worker, with a discount for having seen the prompt. A tie goes to the
        one that was chosen longest ago, so that new prompts spread over the caches. Its
        fingerprint begins with `fingerprint`."""

        def cost(worker: Worker) -> tuple[float, int]:
            if self.options.policy == "round_robin":
                return 0, worker.last_chosen
            known = worker.seen.share_of(prompt) if prompt else 0
            return (worker.requests + IDLE_LOAD) * (1 - known / 2), worker.last_chosen

        def fits(worker: Worker) -> bool:
            alike = worker.status.fingerprint.startswith(fingerprint or "")
            return alike and worker.has_room and worker not in excluding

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
            status = await self._status(worker)
        except _UnhealthyError as error:
            # A worker that has never answered, but accepts the connection, is still loading.
            if worker.healthy or (worker.problem == UNHEARD and str(error) != _SILENT):
                log.warning("The %s worker at %s is down: %s", worker.role, worker.url, error)
            return worker.mark_down(str(error))
        if status.instance != worker.status.instance:
            worker.seen, worker.penalty = SeenPrefixes(), Penalty()
        is_news = not worker.healthy or status.instance != worker.status.instance
        worker.status = status
        if is_news:
            self._take_in(worker)

    def objection(self, worker: Worker, role: Role) -> str | None:
        """Says why --require-same-fingerprint rules out `worker` in that role, if it does. A
        worker that is down still counts, so that it cannot come back as something else."""
        if not self.options.require_same_fingerprint:
            return None
        kinds = {Kind.of(each.accepted, each.role) for each in self.workers if each.accepted}
        if names := Kind.of(worker.status, role).differences(kinds):
            return f"it differs from the fleet in its {', '.join(names)}"
        return None

    def describe(self, workers: Iterable[Worker]) -> list[dict[str, Any]]:
        """Returns the entries of /workers."""
        kinds = self._kinds()
        return [
            each.describe() | {"differs_in": each.kind.differences(kinds) if each.heard else []}
            for each in workers
        ]

    def warn_if_unlike(self, worker: Worker) -> None:
        if names := worker.kind.differences(self._kinds()):
            log.warning(
                "The %s worker at %s differs from other workers in its %s, so the same request "
                "may get different answers. Each request stays among workers that are alike. "
                "GET /workers shows the fingerprints, and --require-same-fingerprint refuses "
                "such a worker.",
                *(worker.role, worker.url, ", ".join(names)),
            )

    def _kinds(self) -> set[Kind]:
        return {worker.kind for worker in self.workers if worker.healthy}

    def _take_in(self, worker: Worker) -> None:
        """Decides on a worker that has begun to answer."""
        role, url = worker.role, worker.url
        if objection := self.objection(worker, role):
            if not worker.refused:
                log.warning("The %s worker at %s is refused: %s", role, url, objection)
            return worker.mark_down(objection, refused=True)
        log.info("The %s worker at %s is up", role, url)
        worker.healthy, worker.refused, worker.accepted = True, False, worker.status
        self.warn_if_unlike(worker)
        if role == "decode" and not worker.status.consumes and self.has("prefill"):
            log.warning(
                "The decode worker at %s computes every prompt itself, because its "
                "--kv-transfer-config has neither the kv_role kv_consumer nor kv_both.",
                url,
            )

    async def _status(self, worker: Worker) -> Status:
        """Asks for the list of models, which unlike /health also shows that the API key fits."""
        timeout = aiohttp.ClientTimeout(total=self.options.health_timeout, ceil_threshold=1e9)
        try:
            url = f"{worker.url}/v1/models"
            async with self.session.get(url, timeout=timeout, allow_redirects=False) as reply:
                if not reply.ok:
                    raise _UnhealthyError(f"it {await describe_error(reply)}")
                await reply.read()
            return msgspec.json.decode(reply.headers.get(STATUS_HEADER, "{}"), type=Status)
        except TimeoutError:
            raise _UnhealthyError(_SILENT) from None
        except (aiohttp.ClientError, ValueError, msgspec.DecodeError) as error:
            raise _UnhealthyError(str(error) or "its connection broke") from None
