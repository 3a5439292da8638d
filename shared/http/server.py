"""What every Baton HTTP server has: error replies, the API key, streams and shutdown."""

import asyncio
import hmac
import logging
import signal
import socket
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NoReturn

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from baton.shared.errors import SetupError
from baton.shared.http import request_log
from baton.shared.http.admission import Admission
from baton.shared.protocol.body import MAX_BODY_BYTES, Body, parse_body
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "VLLM_API_KEY"
BODY_SECONDS = 60


@dataclass(frozen=True)
class HttpOptions:
    api_key: str | None = None
    send_timeout: float = 60.0  # How long a client may leave a stream unread.
    drain_timeout: float = 30.0  # How long requests may take to finish after SIGTERM.
    keyless_paths: tuple[str, ...] = ("/health",)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host."
        ) from None


def http_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def json_response(payload: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


def own_address(request: web.Request) -> str:
    """The address at which the caller has reached this server."""
    return str(request.get_extra_info("sockname", [""])[0])


async def read_body(request: web.Request) -> Body:
    return parse_body(await read_bytes(request))


async def read_bytes(request: web.Request, limit: int = MAX_BODY_BYTES) -> bytes:
    try:
        if (request.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit, request.content_length or 0)
        async with asyncio.timeout(BODY_SECONDS):
            if limit == MAX_BODY_BYTES:  # That is the application's own.
                return await request.read()
            return await request.clone(client_max_size=limit + 1).read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The body is larger than {limit:,} bytes.", status=413) from None
    except web.RequestPayloadError:
        raise ApiError("The body does not match its length or its encoding.") from None
    except TimeoutError:
        raise ApiError(f"The body took more than {BODY_SECONDS} s to arrive.", status=408) from None


class ClientGoneError(Exception):
    """The client has left, or has been cut off."""


class EventStream:
    """A streamed reply, by default of server-sent events. A client that stops reading it for
    `send_timeout` seconds is cut off."""

    def __init__(
        self, request: web.Request, send_timeout: float, content_type: str | None = None
    ) -> None:
        content_type = content_type or "text/event-stream; charset=utf-8"
        headers = {"Content-Type": content_type, "Cache-Control": "no-cache"}
        self.response = web.StreamResponse(headers=headers)
        self._request = request
        self._send_timeout = send_timeout

    async def begin(self) -> None:
        await self.send(b"")

    async def send(self, data: bytes) -> None:
        """Once the stream has begun, `data` is queued before this first waits. So cancelling
        the call cannot lose it."""
        try:
            async with asyncio.timeout(self._send_timeout):
                await self.response.prepare(self._request)  # This does nothing the second time.
                await self.response.write(data)
        except (TimeoutError, ConnectionError):
            self.abort()

    def abort(self) -> NoReturn:
        if self._request.transport:
            self._request.transport.abort()
        raise ClientGoneError from None


def _new_app(options: HttpOptions) -> web.Application:
    expected = f"Bearer {options.api_key}".encode()

    def authorize(request: web.Request) -> None:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in options.keyless_paths and not hmac.compare_digest(given, expected):
            raise ApiError("The API key is missing or wrong.", status=401)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        request_log.begin(request.headers.get(request_log.HEADER, ""))
        try:
            if options.api_key:
                authorize(request)
            return await handler(request)
        except ApiError as error:
            failure = error
        except web.HTTPError as error:
            route = f"{request.method} {request.rel_url.raw_path[:200]!a}"
            failure = ApiError(f"{error.reason}: {route}", status=error.status)
        except (ClientGoneError, ConnectionResetError):
            return web.Response(status=499)  # Nobody is left to read it.
        except Exception:
            log.exception("A request failed")
            failure = ApiError("The server failed. Its log has the cause.", status=500)
        response = json_response(failure.body(), failure.status)
        if failure.retry_after:
            response.headers["Retry-After"] = str(failure.retry_after)
        return response

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES + 1)
    app.router.add_get("/version", _version)
    app.on_response_prepare.append(_echo_request_id)
    return app


async def _version(request: web.Request) -> web.Response:
    return json_response({"version": metadata.version("baton-serve")})


async def _echo_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request_log.header())


async def serve(
    routes: Iterable[web.RouteDef],
    admission: Admission,
    options: HttpOptions,
    listener: socket.socket,
    *services: Coroutine[Any, Any, None],
) -> None:
    """Serves until a signal says to stop, or until one of `services` fails."""
    app = _new_app(options)
    app.add_routes(routes)
    tasks = [asyncio.create_task(work) for work in (*services, _until_stopped(admission, options))]
    # Without handler_cancellation, aiohttp keeps working for a client that has left.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        await runner.cleanup()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _until_stopped(admission: Admission, options: HttpOptions) -> None:
    """SIGTERM drains. SIGINT, or any second signal, stops at once."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    if await signals.get() == signal.SIGTERM:
        log.info("Draining for at most %g s", options.drain_timeout)
        draining = asyncio.create_task(admission.drain(options.drain_timeout))
        draining.add_done_callback(lambda _: signals.put_nowait(signal.SIGINT))
        await signals.get()
