"""Reads the body of a request, within limits on its size and its time."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton.shared.http.admission import Hold
from baton.shared.http.inflater import Inflater
from baton.shared.http.replies import SMALL_BYTES
from baton.shared.protocol.body import MAX_BODY_BYTES, Body, parse_body_in_steps
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.pacing import Steps, paced, pause, stagger

BODY_SECONDS = 60
_SHORT_TEXT = 4 << 10  # Several bodies of this size can be tokenized in one turn of the loop.


async def read_body(request: web.Request, hold: Hold | None = None) -> Body:
    data = await read_bytes(request, hold=hold)
    body = await paced(parse_body_in_steps(data))
    if len(data) > _SHORT_TEXT:
        await pause()
    return body


async def read_bytes(
    request: web.Request, limit: int = MAX_BODY_BYTES, hold: Hold | None = None
) -> bytes:
    """Reads a body and inflates it, both only as far as `limit`. It counts towards `hold`."""
    body, received = bytearray(), 0

    def check(size: int) -> None:
        if size > limit:
            raise ApiError(f"The body is larger than {limit:,} bytes.", status=413)

    def take(data: bytes) -> Steps[None]:
        for piece in inflater.feed(data):
            body.extend(piece)
            check(len(body))
            if hold:
                hold.need(body_bytes=len(body))
            yield

    check(int(request.headers.get("Content-Length", "").lstrip("0") or 0))
    inflater = Inflater(request.headers.get("Content-Encoding", ""))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for data in request.content.iter_any():
                check(received := received + len(data))
                await paced(take(data))
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError("The body does not match its length or its encoding.") from None
    except TimeoutError:
        raise ApiError(f"The body took more than {BODY_SECONDS} s to arrive.", status=408) from None
    inflater.finish()
    await (pause() if len(body) > SMALL_BYTES else stagger())
    return bytes(body)
