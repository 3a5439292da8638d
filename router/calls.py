"""The router's requests to a worker."""

import contextlib
import io
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from baton.router.worker import Worker, WorkerBusyError, WorkerDownError, WorkerError
from baton.shared.http import request_log
from baton.shared.protocol.errors import ApiError


class _Error(msgspec.Struct):
    message: str
    param: str | None = None


@contextlib.asynccontextmanager
async def call(
    session: aiohttp.ClientSession,
    worker: Worker,
    path: str,
    body: bytes | None = None,
    content_type: str = "application/json",
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Posts `body`, or makes a GET without one. Raises a `WorkerError` for every failure that is
    the worker's and not the request's."""
    method, data = ("GET", None) if body is None else ("POST", io.BytesIO(body))
    headers = {"Content-Type": content_type} | request_log.header()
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


async def raise_refusal(reply: aiohttp.ClientResponse) -> None:
    """If the worker has refused the request, raises its error as the router's own."""
    if reply.status == 200:
        return
    try:
        error = msgspec.json.decode(await reply.read(), type=dict[str, _Error])["error"]
    except (msgspec.DecodeError, KeyError):
        raise ApiError(f"A worker answered with status {reply.status}.", status=502) from None
    raise ApiError(error.message, error.param, reply.status)
