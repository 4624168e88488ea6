"""What the console adds to a member's API port: its page, and a few control routes for the cluster's own key."""

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from baton_agent.api.caller import ADMIN, caller_of
from baton_agent.api.errors import ApiError
from baton_agent.console.page import is_page, page

PREFIX = "/console/api/"
# Invites, keys and the removal of models are left out: those take a shell on a member.
LENT_ROUTES = frozenset({"status", "models", "plan", "deploy", "undeploy", "figures", "failures", "bundle"})

_NOT_ADMIN = "This key may only use the models. Administration takes the cluster's own key, which `baton key` prints."


def with_console(api: ASGIApp, control: ASGIApp) -> ASGIApp:
    """Each request to it must be marked with its caller."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if is_page(scope):
            return await page()(scope, receive, send)
        if not scope["path"].startswith(PREFIX):
            return await api(scope, receive, send)
        route, is_admin = scope["path"].removeprefix(PREFIX), caller_of(Request(scope)) == ADMIN
        if route == "session":
            return await JSONResponse({"admin": is_admin})(scope, receive, send)
        if route not in LENT_ROUTES:
            return await api(scope, receive, send)  # for its usual 404
        if not is_admin:
            return await ApiError(403, _NOT_ADMIN, code="admin_only").response()(scope, receive, send)
        return await control({**scope, "path": f"/control/{route}"}, receive, send)

    return app
