"""Keeps the fleet in step with the addresses of a name, such as a headless service's."""

import asyncio
import logging
import socket
from dataclasses import dataclass

from baton.router.fleet import MOST_WORKERS, Fleet
from baton.router.worker import Role, Worker
from baton.shared.http.server import http_url

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    """Each address of `name` has a worker of this role, which listens on `port`."""

    role: Role
    name: str
    port: int
    interval: float  # seconds between look-ups


class Discovery:
    """Adds and removes the workers of one service, and touches no others."""

    def __init__(self, fleet: Fleet, service: Service) -> None:
        self._fleet = fleet
        self._service = service
        self._found: dict[str, Worker] = {}  # by URL
        self._resolves = True

    async def run(self) -> None:
        while True:
            self._update(await self._look_up())
            await asyncio.sleep(self._service.interval)

    async def _look_up(self) -> set[str]:
        """Returns the workers' URLs, or none if the look-up fails."""
        name, port = self._service.name, self._service.port
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                name, port, type=socket.SOCK_STREAM
            )
        except OSError as error:
            if self._resolves:
                log.warning("%s has no addresses for now: %s", name, error.strerror)
            self._resolves = False
            return set()
        self._resolves = True
        # A host with an address of each family is still one worker.
        chosen = [each for each in found if each[0] == socket.AF_INET] or found
        return {http_url(str(address[0]), port) for *_, address in chosen}

    def _update(self, urls: set[str]) -> None:
        """A worker that has left the name drains, and is then removed. But no addresses at all may
        be the name server's fault, so then only the workers that are down have left."""
        fleet, role, name = self._fleet, self._service.role, self._service.name
        for url, worker in list(self._found.items()):
            if urls or not worker.healthy:
                worker.unlisted = url not in urls
            if worker.unlisted and not worker.requests and not worker.removed:
                fleet.remove(worker)
                log.info("The %s worker at %s has left %s, and was removed", worker.role, url, name)
            if worker.removed:
                del self._found[url]
        known = {worker.url for worker in fleet.workers if worker.role == role}
        for url in sorted(urls - known - self._found.keys()):
            if len(fleet.workers) < MOST_WORKERS:
                self._found[url] = Worker(url, role)
                fleet.add(self._found[url])
                log.info("The %s worker at %s was found under %s", role, url, name)
