"""Accepts a server's connections while it has file descriptors for them.

asyncio's own loop logs a traceback and sets a timer for every connection that it cannot accept.
"""

import asyncio
import contextlib
import resource
import socket

from aiohttp import web

from baton.shared.http.faults import RareWarning
from baton.shared.http.header_deadline import HeaderDeadline
from baton.shared.http.tls import Tls

RETRY_SECONDS = 0.1
_BURST = 16  # connections in one turn of the loop


async def accept(
    listener: socket.socket, server: web.Server, header_timeout: float, tls: Tls | None = None
) -> None:
    """Clients get half of the descriptors at most, so that the server can still reach its peers
    for those that it has. Further clients wait in the listener's backlog."""
    loop, warn, too_slow = asyncio.get_running_loop(), RareWarning(), RareWarning()
    starting: set[asyncio.Task[None]] = set()

    async def start(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left already, or its TLS failed.
            await loop.connect_accepted_socket(
                lambda: HeaderDeadline(server(), header_timeout, too_slow),
                connection,
                ssl=tls.context() if tls else None,
                ssl_handshake_timeout=header_timeout if tls else None,
            )

    async def wait(problem: str, most: int) -> None:
        warn(f"New connections must wait: {problem}. `ulimit -n` allows {most} open files.")
        await asyncio.sleep(RETRY_SECONDS)

    listener.setblocking(False)
    while True:
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most // 2 <= len(server.connections) + len(starting):
            await wait("clients hold half of the file descriptors", most)
            continue
        try:
            connection, _ = await loop.sock_accept(listener)
        except ConnectionError:
            continue
        except OSError as error:
            await wait(str(error.strerror), most)
            continue
        starting.add(task := asyncio.create_task(start(connection)))
        task.add_done_callback(starting.discard)
        if len(starting) >= _BURST:
            await asyncio.sleep(0)  # `pause` would put a health check behind all long work.
