"""The router's requests to a worker."""

import contextlib
import io
from collections.abc import AsyncIterator
from typing import TypeVar

import aiohttp
import msgspec

from baton.router.worker import (
    Worker,
    WorkerBusyError,
    WorkerChangedError,
    WorkerDownError,
    WorkerError,
    WorkerFaultError,
)
from baton.shared.http import request_log
from baton.shared.http.replies import SMALL_BYTES
from baton.shared.protocol import routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.long_calls import decode_in_steps
from baton.shared.protocol.pacing import paced, pause

T = TypeVar("T")


class _Error(msgspec.Struct):
    message: str
    param: str | None = None


class _ErrorBody(msgspec.Struct):
    error: _Error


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
            raise WorkerDownError(worker, await describe_error(reply))
        if reply.status >= 500:
            raise WorkerFaultError(worker, await describe_error(reply), await _as_own(reply))
        if reply.status == routed.OTHER_FINGERPRINT and worker.is_baton:
            raise restarted(worker)
        yield reply


def restarted(worker: Worker) -> WorkerError:
    """Returns the error for a worker whose fingerprint has changed, and has it probed at once."""
    worker.suspected.set()
    return WorkerChangedError(worker, "has restarted with another fingerprint")


async def raise_refusal(reply: aiohttp.ClientResponse) -> None:
    """If the worker has refused the request, raises its error as the router's own."""
    if reply.status != 200:
        raise await _as_own(reply)


async def _as_own(reply: aiohttp.ClientResponse) -> ApiError:
    unreadable = ApiError(f"A worker answered with status {reply.status}.", status=502)
    return await error_in(reply) or unreadable


async def error_in(reply: aiohttp.ClientResponse) -> ApiError | None:
    """Returns the error in a reply's body, if it has OpenAI's or Anthropic's shape."""
    try:
        error = msgspec.json.decode(await reply.read(), type=_ErrorBody).error
    except (msgspec.DecodeError, ValueError):
        return None
    return ApiError(error.message, error.param, reply.status)


async def describe_error(reply: aiohttp.ClientResponse) -> str:
    """Says what a worker did, in words that follow its name in a line of the log."""
    error = await error_in(reply)
    return f"answered with status {reply.status}" + (f": {str(error)[:300]!a}" if error else "")


async def read_msgpack(worker: Worker, reply: aiohttp.ClientResponse, kind: type[T]) -> T:
    await raise_refusal(reply)
    data = await reply.read()
    try:
        value = await paced(decode_in_steps(data, kind))
    except ApiError:
        raise WorkerDownError(worker, "sent a reply that cannot be read") from None
    if len(data) > SMALL_BYTES:
        await pause()
    return value
