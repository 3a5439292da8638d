"""The error that fails one request."""

from typing import Any

MESSAGES_ROUTE = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}
# With this code, Anthropic's SDK sends the whole conversation again, without a thread.
_ANTHROPIC_DETAILS: dict[str | None, dict[str, Any]] = {
    "thread": {"details": {"error_code": "thread_unsupported_request"}}
}


class ApiError(Exception):
    """`param` names the field at fault, and `status` is the HTTP status that fits."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, retry_after: int = 0
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.retry_after = retry_after  # in seconds, for a request that was not even begun

    def body(self, route: str = "") -> dict[str, Any]:
        """The error in Anthropic's shape on the routes of that API, and else in OpenAI's."""
        is_anthropic = route.startswith(MESSAGES_ROUTE)
        own_fault = "api_error" if is_anthropic else "server_error"
        usual = own_fault if self.status >= 500 else "invalid_request_error"
        kind = (_ANTHROPIC_TYPES if is_anthropic else _TYPES).get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param}
        if is_anthropic:
            return {"type": "error", "error": error | _ANTHROPIC_DETAILS.get(self.param, {})}
        return {"error": error | {"code": self.status}}
