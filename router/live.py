"""The live page. Its files hold no data and need no API key, but the data that it fetches does."""

import asyncio
from importlib import resources

import msgspec
from aiohttp import web

from baton.router.fleet import Fleet
from baton.router.journal import Journal
from baton.router.worker import Worker
from baton.shared.dialects.dialect import Json
from baton.shared.http.admission import Admission
from baton.shared.http.replies import json_response
from baton.shared.protocol import activity
from baton.shared.protocol.gate import Gate

_SCRIPTS = "main", "dom", "workers", "latency", "experts", "requests", "chat"
FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class LivePage:
    def __init__(
        self, fleet: Fleet, journal: Journal, admission: Admission, gate: Gate, model: str
    ) -> None:
        """The page names `model` until a worker has said which one it serves."""
        self._fleet = fleet
        self._journal = journal
        self._admission = admission
        self._gate = gate
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.get(activity.ROUTE, self._activity), *(web.get(path, _file) for path in FILES)]

    async def _activity(self, request: web.Request) -> web.Response:
        workers = self._fleet.workers
        entries = map(self._with_activity, workers, self._fleet.describe(workers))
        return json_response(
            {
                "workers": await asyncio.gather(*entries),
                "model": self._model,
                "draining": self._admission.draining,
                "paused": self._gate.paused,
                "requests": self._journal.report(request.query.get("cursor", "")),
            }
        )

    async def _with_activity(self, worker: Worker, entry: Json) -> Json:
        text = await self._fleet.fetch(worker, activity.ROUTE) if worker.healthy else ""
        try:
            told = msgspec.json.decode(text, type=activity.Activity)
        except msgspec.DecodeError:
            told = None
        state = worker.state(router_refuses=self._admission.draining or self._gate.refuses)
        return entry | {"state": state, "activity": told}


async def _file(request: web.Request) -> web.Response:
    name, kind = FILES[request.path]
    body = (resources.files(__package__) / "page" / name).read_bytes()
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)
