"""The router's health check of one worker."""

import aiohttp
import msgspec

from baton.router.calls import describe_error
from baton.shared.protocol.routed import STATUS_HEADER, Status

SILENT = "it does not answer"


class UnhealthyError(Exception):
    """A worker has failed a health check. The message says how."""


async def status_of(session: aiohttp.ClientSession, url: str, seconds: float) -> Status:
    """Asks for the list of models, which unlike /health also shows that the API key fits."""
    timeout = aiohttp.ClientTimeout(total=seconds, ceil_threshold=1e9)
    try:
        async with session.get(f"{url}/v1/models", timeout=timeout, allow_redirects=False) as reply:
            if not reply.ok:
                raise UnhealthyError(f"it {await describe_error(reply)}")
            await reply.read()
        return msgspec.json.decode(reply.headers.get(STATUS_HEADER, "{}"), type=Status)
    except TimeoutError:
        raise UnhealthyError(SILENT) from None
    except (aiohttp.ClientError, ValueError, msgspec.DecodeError) as error:
        raise UnhealthyError(str(error) or "its connection broke") from None
