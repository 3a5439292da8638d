"""Who may call which route."""

import hmac
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from baton.shared.protocol.errors import ApiError

# A page in a browser, or a client behind a proxy, only seems to be on this host.
_FROM_ELSEWHERE = "Origin", "Forwarded", "X-Forwarded-For", "X-Real-Ip"


@dataclass(frozen=True)
class Access:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    keyless_paths: tuple[str, ...] = ("/health", "/live")

    @property
    def own_key(self) -> str | None:
        """The key for ordinary calls to the other servers of a fleet."""
        return self.api_keys[0] if self.api_keys else None

    @property
    def keys(self) -> list[str]:
        return list(filter(None, (*self.api_keys, self.admin_key)))

    def check(self, request: web.Request) -> None:
        """The check for every route. The admin key does all that a client's does."""
        is_open = not self.api_keys or request.path in self.keyless_paths
        if not (is_open or _presents(request, self.keys)):
            hint = " --keyless-metrics opens this route." * (request.path == "/metrics")
            raise ApiError(f"The API key is missing or wrong.{hint}", status=401)

    def check_admin(self, request: web.Request) -> None:
        """The further check for a route that changes the fleet or its weights."""
        if self.admin_key:
            if not _presents(request, [self.admin_key]):
                status = 403 if self.api_keys else 401
                raise ApiError("This route needs the server's --admin-key.", status=status)
        elif not self.api_keys and not _is_local(request):
            message = "Without --admin-key or --api-key, only the server's own host may call this."
            raise ApiError(message, status=403)


ACCESS = web.AppKey("access", Access)


def admin(handler: Handler) -> Handler:
    """Marks a route of the router or of a worker as an operator's: `web.post(path, admin(h))`."""

    async def guarded(request: web.Request) -> web.StreamResponse:
        request.app[ACCESS].check_admin(request)
        return await handler(request)

    return guarded


def _presents(request: web.Request, keys: Iterable[str]) -> bool:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    bearer = key if scheme.lower() == "bearer" else ""
    sent = bearer, request.headers.get("X-Api-Key", "")  # Anthropic's clients send the latter.
    given = [each.strip().encode(errors="replace") for each in sent]
    expected = (each.encode(errors="replace") for each in keys)
    return any(hmac.compare_digest(one, other) for one in expected for other in given)


def _is_local(request: web.Request) -> bool:
    remote, own = request.remote or "::", request.get_extra_info("sockname", [""])[0]
    is_near = remote == own or ipaddress.ip_address(remote).is_loopback
    return is_near and not any(name in request.headers for name in _FROM_ELSEWHERE)
