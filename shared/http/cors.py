"""Cross-origin resource sharing: which pages in a browser may call a server. By default none."""

from dataclasses import dataclass

from aiohttp import web

from baton.shared.http import request_log
from baton.shared.protocol.errors import ApiError

_METHOD = "Access-Control-Request-Method"
_ALWAYS_ALLOWED = "accept", "accept-language", "content-language", "content-type"
_CACHED_SECONDS = 600


@dataclass(frozen=True)
class Cors:
    """In each list, * stands for everything."""

    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False

    def preflight(self, request: web.Request) -> web.Response | None:
        """Answers a browser's question whether it may send a request. That never has a key."""
        if not (self.origins and request.method == "OPTIONS" and _METHOD in request.headers):
            return None
        method = request.headers[_METHOD]
        listed = request.headers.get("Access-Control-Request-Headers", "").split(",")
        names = list(filter(None, map(str.strip, listed)))
        for flag, allowed, asked in (
            ("origins", self.origins, [request.headers.get("Origin", "")]),
            ("methods", self.methods, [method]),
            ("headers", self.headers + _ALWAYS_ALLOWED, names),
        ):
            if not all(_allows(allowed, each) for each in asked):
                raise ApiError(f"The server's --allowed-{flag} rule this out.", status=403)
        granted = {"Allow-Methods": method, "Allow-Headers": ", ".join(names)}
        granted["Max-Age"] = str(_CACHED_SECONDS)
        headers = {f"Access-Control-{name}": value for name, value in granted.items()}
        return web.Response(status=204, headers=headers)

    async def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        """Lets the page read a reply, be it a stream or an error."""
        headers, origin = response.headers, request.headers.get("Origin", "")
        headers.add("Vary", "Origin")
        if _allows(self.origins, origin):
            headers["Access-Control-Allow-Origin"] = origin
            headers["Access-Control-Expose-Headers"] = f"{request_log.HEADER}, Retry-After"
            if self.credentials:
                headers["Access-Control-Allow-Credentials"] = "true"


def _allows(allowed: tuple[str, ...], asked: str) -> bool:
    """What is allowed goes back in a header, so it must be plain text."""
    is_plain = bool(asked) and asked.isascii() and asked.isprintable()
    return is_plain and any(each.lower() in ("*", asked.lower()) for each in allowed)
