"""Who sent a request."""

from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass(frozen=True)
class Caller:
    id: str  # never reused, since cached prompts and stored files belong to it
    name: str
    is_admin: bool


ADMIN = Caller("admin", "admin", is_admin=True)


def identified(app: ASGIApp, caller: Caller) -> ASGIApp:
    """The app, with each request marked as this caller's."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        scope.setdefault("state", {})["caller"] = caller
        await app(scope, receive, send)

    return marked


def caller_of(http: Request) -> Caller:
    caller: Caller = http.state.caller
    return caller
