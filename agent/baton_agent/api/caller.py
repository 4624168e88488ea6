"""Who sent a request. A caller is an id that is never reused, since cached prompts and stored files belong to it."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

# The cluster's own key, however often it is replaced, and the control socket.
ADMIN = "admin"


def identified(app: ASGIApp, caller: str) -> ASGIApp:
    """The app, with each request marked as this caller's."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["caller"] = caller
        await app(scope, receive, send)

    return marked


def caller_of(http: Request) -> str:
    caller: str = http.state.caller
    return caller
