"""The error that fails one request."""

from typing import Any

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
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

    def body(self) -> dict[str, Any]:
        """The error in OpenAI's shape."""
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        }
