"""The router's requests to a worker."""

import contextlib
import io
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from baton.router.worker import Worker, WorkerBusyError, WorkerDownError, WorkerError
from baton.shared.http import request_log


@contextlib.asynccontextmanager
async def call(
    session: aiohttp.ClientSession, worker: Worker, path: str, body: object = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Raises a `WorkerError` for all that is the worker's doing and not the request's."""
    method, data = (
        ("GET", None) if body is None else ("POST", io.BytesIO(msgspec.json.encode(body)))
    )
    headers = {"Content-Type": "application/json"} | request_log.header()
    url = worker.url + path
    async with (
        worker.call(),
        session.request(method, url, data=data, headers=headers, allow_redirects=False) as reply,
    ):
        if reply.status == 429:
            raise WorkerBusyError(worker, "is full")
        if reply.status == 503:
            worker.suspected.set()
            if "Retry-After" in reply.headers:
                raise WorkerError(worker, "is shutting down")
            raise WorkerDownError(worker, "has lost a rank")
        yield reply
