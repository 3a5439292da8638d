"""The routes that show and change the fleet."""

import logging
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from baton.router.fingerprints import warn_if_unlike
from baton.router.fleet import MOST_WORKERS, Fleet
from baton.router.roster import Roster
from baton.router.worker import Role, Worker
from baton.shared.http.access import admin
from baton.shared.http.bodies import read_body
from baton.shared.http.replies import json_response
from baton.shared.protocol.body import convert
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

_URL = r"(?a)\Ahttps?://([\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\]):\d{1,5}/?\Z"


class _Addition(Struct, forbid_unknown_fields=True):
    url: Annotated[str, Meta(pattern=_URL)]
    role: Role


class _Change(Struct, forbid_unknown_fields=True):
    role: Role | None = None
    draining: bool | None = None


class FleetAdmin:
    def __init__(self, fleet: Fleet, roster: Roster | None) -> None:
        self._roster = roster
        self._fleet = fleet

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/workers", self._list),
            web.post("/workers", admin(self._add)),
            web.patch("/workers/{id}", admin(self._change)),
            web.delete("/workers/{id}", admin(self._remove)),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        return json_response(self._fleet.describe(self._fleet.workers))

    async def _add(self, request: web.Request) -> web.Response:
        asked = convert(await read_body(request), _Addition)
        worker = Worker(asked.url.removesuffix("/"), asked.role)
        if not 0 < int(worker.url.rpartition(":")[2]) < 65536:
            raise ApiError("url must have a port from 1 to 65535.", "url")
        if self._fleet.options.require_same_fingerprint:
            await self._fleet.probe(worker)
            if worker.refused:
                raise ApiError(f"{worker.id} is refused: {worker.problem}.", "url", status=409)
        if any(other.id == worker.id for other in self._fleet.workers):
            raise ApiError(f"{worker.id} is in the fleet already.", "url", status=409)
        if len(self._fleet.workers) >= MOST_WORKERS:
            raise ApiError(f"A router has at most {MOST_WORKERS} workers.", status=409)
        self._fleet.add(worker)
        self._save()
        log.info("The %s worker at %s was added", worker.role, worker.url)
        return json_response(self._fleet.describe([worker])[0], 201)

    async def _change(self, request: web.Request) -> web.Response:
        """Changes a worker's role, or drains it. The requests that it has run to their end."""
        change, workers = convert(await read_body(request), _Change), self._named(request)
        for worker in workers:
            role, status = change.role or worker.role, worker.status
            if role != worker.role and not (status.produces and status.consumes):
                raise ApiError("Only a kv_both worker can change its role.", "role", status=409)
            if role != worker.role and worker.accepted:
                if objection := self._fleet.objection(worker, role):
                    raise ApiError(f"{worker.id} cannot {role}: {objection}.", "role", status=409)
                worker.role = role
                warn_if_unlike(worker, self._fleet.workers)
            worker.role = role
            worker.drained = worker.drained if change.draining is None else change.draining
            state = "drains" if worker.drained else "takes requests"
            log.info("The %s worker at %s %s", worker.role, worker.url, state)
        self._save()
        return json_response(self._fleet.describe(workers)[0])

    async def _remove(self, request: web.Request) -> web.Response:
        for worker in self._named(request):
            self._fleet.remove(worker)
            log.info("The %s worker at %s was removed", worker.role, worker.url)
        self._save()
        return web.Response(status=204)

    def _save(self) -> None:
        if self._roster:
            self._roster.save(self._fleet.workers)

    def _named(self, request: web.Request) -> list[Worker]:
        """The workers with the id in the path: two, if the flags list an address in both roles."""
        name = request.match_info["id"]
        if workers := [worker for worker in self._fleet.workers if worker.id == name]:
            return workers
        raise ApiError(f"There is no worker with the id {name[:200]!a}.", status=404)
