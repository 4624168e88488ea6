"""Failures in the shape that OpenAI's clients parse."""

from collections.abc import Mapping

from starlette.responses import JSONResponse

# The SDKs retry every 5xx unless told that it is pointless.
DO_NOT_RETRY = {"x-should-retry": "false"}

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str = "", code: str = "", headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.choice = 0  # which of its request's choices met it
        self._status = status
        self._headers = headers
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param or None, "code": code or None}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self._status, self._headers)
