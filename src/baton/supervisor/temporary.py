"""Runs a server for the duration of a bench's measurement."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Sequence

import aiohttp

from baton.shared.errors import SetupError
from baton.shared.http.server import API_KEY_VARIABLE, http_url, listen
from baton.supervisor import child
from baton.supervisor.service import POLL_SECONDS

_STOP_SECONDS = 10


@contextlib.asynccontextmanager
async def running(session: aiohttp.ClientSession, words: Sequence[str]) -> AsyncIterator[str]:
    """Starts `baton up` or `baton serve`, and yields its URL once every worker is ready."""
    listener = listen("127.0.0.1", 0)
    url, environment = http_url(*listener.getsockname()), {API_KEY_VARIABLE: ""}
    process = child.Process("baton", words, listener, environment, quiet=True)
    try:
        while not await is_ready(session, url, has_router=words[0] == "up"):
            if process.poll() is not None:
                command = shlex.join(["baton", *words])
                raise SetupError(
                    process.error_message() or f"This failed. Run it to see why: {command}"
                )
            await asyncio.sleep(POLL_SECONDS)
        yield url
    finally:
        process.stop()
        process.reap(_STOP_SECONDS)


async def is_ready(session: aiohttp.ClientSession, url: str, has_router: bool) -> bool:
    try:
        path, timeout = "/workers" if has_router else "/health", aiohttp.ClientTimeout(total=1)
        async with session.get(url + path, timeout=timeout, raise_for_status=True) as reply:
            return not has_router or all(worker["healthy"] for worker in await reply.json())
    except (aiohttp.ClientError, TimeoutError):
        return False
