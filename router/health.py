"""The router's health check of one worker."""

from types import SimpleNamespace

import aiohttp
import msgspec

from baton.router.calls import describe_error
from baton.router.worker import Worker
from baton.shared.protocol.routed import STATUS_HEADER, Status

SILENT = "it does not answer"


class UnhealthyError(Exception):
    """A worker has failed a health check. The message says how."""


def connection_trace() -> aiohttp.TraceConfig:
    """For the session of the health checks. A worker takes connections before it loads its model,
    which tells one that is loading from one that is not there."""

    async def connected(session: object, context: SimpleNamespace, details: object) -> None:
        context.trace_request_ctx["worker"].listens = True

    trace = aiohttp.TraceConfig()
    trace.on_connection_create_end.append(connected)
    return trace


async def status_of(session: aiohttp.ClientSession, worker: Worker, seconds: float) -> Status:
    """Asks for the list of models, which unlike /health also shows that the API key fits."""
    timeout = aiohttp.ClientTimeout(total=seconds, ceil_threshold=1e9)
    try:
        async with session.get(
            f"{worker.url}/v1/models",
            timeout=timeout,
            allow_redirects=False,
            trace_request_ctx={"worker": worker},
        ) as reply:
            worker.has_answered = True
            if not reply.ok:
                raise UnhealthyError(f"it {await describe_error(reply)}")
            await reply.read()
        return msgspec.json.decode(reply.headers.get(STATUS_HEADER, "{}"), type=Status)
    except TimeoutError:
        raise UnhealthyError(SILENT) from None
    except (aiohttp.ClientError, ValueError, msgspec.DecodeError) as error:
        if isinstance(error, aiohttp.ClientConnectionError):  # Its process has ended.
            worker.listens = worker.has_answered = False
        raise UnhealthyError(str(error) or "its connection broke") from None
