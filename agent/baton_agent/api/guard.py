"""Who may use the API."""

import secrets
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from baton_agent.api.caller import ADMIN, identified
from baton_agent.api.errors import ApiError
from baton_agent.errors import COMPUTE_ONLY


class RequireKey:
    """Guards every route but `GET /health`. A compute node has no key, and so refuses them all."""

    def __init__(self, app: ASGIApp, key: Callable[[], str | None]) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = (scope["method"], scope["path"]) == ("GET", "/health")
        refusal = None if is_open else self._refusal(Headers(scope=scope).get("authorization", ""))
        await (refusal.response() if refusal else identified(self._app, ADMIN))(scope, receive, send)

    def _refusal(self, authorization: str) -> ApiError | None:
        if (key := self._key()) is None:
            return ApiError(403, COMPUTE_ONLY)
        scheme, _, offered = authorization.partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(offered.strip().encode(), key.encode()):
            return None
        message = "The API key is missing or wrong. `baton key` prints it; send it as `Authorization: Bearer`."
        return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
