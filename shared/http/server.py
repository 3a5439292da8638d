"""What every Baton HTTP server has: a listener, error replies, the API key and shutdown."""

import asyncio
import logging
import signal
import socket
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter

from baton.shared.errors import SetupError
from baton.shared.http import connections, header_deadline, request_log, stop_signals
from baton.shared.http.access import ACCESS, Access
from baton.shared.http.admission import Admission
from baton.shared.http.cors import Cors
from baton.shared.http.faults import Faults, drop_tracebacks, log_failure
from baton.shared.http.housekeeping import keep_house
from baton.shared.http.replies import ClientGoneError, json_response
from baton.shared.http.tls import Tls
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "VLLM_API_KEY"
ADMIN_KEY_VARIABLE = "BATON_ADMIN_KEY"
_USUAL_ERRORS = 400, 401, 404, 429, request_log.GONE, 500, 502, 503


@dataclass(frozen=True)
class HttpOptions:
    access: Access = field(default_factory=Access)
    send_timeout: float = 60.0  # How long a client may leave a stream unread.
    drain_timeout: float = 30.0  # How long requests may take to finish after SIGTERM.
    sse_keep_alive_interval: float = 15.0  # How long a stream may be silent. 0 is for ever.
    header_timeout: float = 60.0  # How long a request's headers may take to arrive.
    cors: Cors = field(default_factory=Cors)
    root_path: str = ""
    tls: Tls | None = None
    plain_listener: socket.socket | None = None  # a second one without TLS, for the supervisor


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --port or --host."
        ) from None


def http_url(host: str, port: int, secure: bool = False) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if secure else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def own_address(request: web.Request) -> str:
    """The address at which the caller has reached this server."""
    return str(request.get_extra_info("sockname", [""])[0])


def _new_app(options: HttpOptions, registry: CollectorRegistry | None = None) -> web.Application:
    text = "Requests that ended with an error, or with 499 because the client left."
    errors = Counter("baton:request_errors", text, ["status"], registry=registry)
    for status in _USUAL_ERRORS:  # A rate needs a series that was 0 before.
        errors.labels(status)

    @web.middleware
    async def account(request: web.Request, handler: Handler) -> web.StreamResponse:
        record = request_log.begin(request.headers.get(request_log.HEADER, ""))
        status = request_log.GONE
        try:
            with header_deadline.suspended(request):
                response = await handler(request)
            status = record.failure or response.status
            return response
        finally:
            status = 200 if status == request_log.GONE and record.ends_by_closing else status
            # Probes, scrapers and the live page ask all the time, also while the server is down.
            is_poll = request.method in ("GET", "HEAD", "OPTIONS")
            is_failure = status >= 400 and not (is_poll and status in (request_log.GONE, 503))
            if is_failure:
                errors.labels(status).inc()
            if is_failure or not (is_poll or record.quiet):
                record.write(request.method, _logged_path(request, options.access), status)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if (permission := options.cors.preflight(request)) is not None:
                return permission
            options.access.check(request)
            return await handler(request)
        except ApiError as error:
            drop_tracebacks(failure := error)
        except web.HTTPError as error:
            route = f"{request.method} {request.rel_url.raw_path[:200]!a}"
            failure = ApiError(f"{error.reason}: {route}", status=error.status)
        except asyncio.CancelledError as error:  # The client has left.
            drop_tracebacks(error)
            raise
        except (ClientGoneError, ConnectionResetError) as error:
            drop_tracebacks(error)
            return web.Response(status=request_log.GONE)  # Nobody is left to read it.
        except Exception as error:
            log_failure(error)
            failure = ApiError("The server failed. Its log has the cause.", status=500)
        request_log.record().note_error(failure.status, failure.param)
        response = json_response(failure.body(request.path), failure.status)
        if failure.retry_after:
            response.headers["Retry-After"] = str(failure.retry_after)
        return response

    app = web.Application(middlewares=[account, guard])
    app[ACCESS] = options.access
    app.router.add_get("/version", _version)
    app.router.add_get("/live", _live)
    app.on_response_prepare.append(_echo_request_id)
    if options.cors.origins:
        app.on_response_prepare.append(options.cors.mark)
    return app


def _logged_path(request: web.Request, access: Access) -> str:
    """The path without its query. A client that is set up wrongly may put its key into it."""
    path = request.path
    for key in access.keys if request.match_info.http_exception or request.match_info else ():
        path = path.replace(key, "KEY")
    return quote(path[:100], safe="/:", errors="replace")


def _serve_under(root: str, server: web.Server) -> None:
    """Takes `root` off the paths that have it, for a proxy that does not."""
    make = server.request_factory

    def make_stripped(*arguments: Any) -> web.BaseRequest:
        request = make(*arguments)
        url = request.rel_url
        if not url.raw_path.startswith(f"{root}/"):
            return request
        return request.clone(rel_url=url.with_path(url.raw_path[len(root) :], encoded=True))

    server.request_factory = make_stripped


async def _live(request: web.Request) -> web.Response:
    """A process that can say this needs no restart: one whose engine has failed ends itself."""
    return web.Response()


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
    registry: CollectorRegistry | None = None,
) -> None:
    """Serves until a signal says to stop, or until one of `services` fails. The counter of errors
    joins `registry`."""
    app = _new_app(options, registry)
    app.add_routes(routes)
    faults = Faults()
    asyncio.get_running_loop().set_exception_handler(faults.on_loop_error)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,  # Otherwise aiohttp keeps working for a client that has left.
        auto_decompress=False,  # It would inflate even a body that has been refused.
        logger=faults.logger,
        access_log=None,
        shutdown_timeout=0.2,
    )
    await runner.setup()
    assert runner.server is not None
    if options.root_path:
        _serve_under(options.root_path, runner.server)
    tls_of = {listener: options.tls}
    if options.plain_listener:
        tls_of[options.plain_listener] = None
    accepting = [
        asyncio.create_task(connections.accept(each, runner.server, options.header_timeout, tls))
        for each, tls in tls_of.items()
    ]
    others = *services, keep_house(admission), _until_stopped(admission, options)
    tasks = [*accepting, *map(asyncio.create_task, others)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in accepting:
            task.cancel()
        await asyncio.wait(accepting)
        for each in tls_of:
            each.close()
        await runner.cleanup()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _until_stopped(admission: Admission, options: HttpOptions) -> None:
    """SIGTERM drains. SIGINT, or any second signal, stops at once."""
    signals = stop_signals.queue()
    if await signals.get() == signal.SIGTERM:
        log.info("Draining for at most %g s", options.drain_timeout)
        draining = asyncio.create_task(admission.drain(options.drain_timeout))
        draining.add_done_callback(lambda _: signals.put_nowait(signal.SIGINT))
        await signals.get()
