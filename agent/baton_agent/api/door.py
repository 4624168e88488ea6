"""The outermost layer of the API on TCP: what a load balancer sees of a node that is stopping."""

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from baton_agent.console.routes import PREFIX as CONSOLE
from baton_agent.node.drain import Drain


def with_door(api: ASGIApp, drain: Drain) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) == ("GET", "/health"):
            drain.note_health_check()
            answer = JSONResponse({"status": "stopping"}, 503) if drain.has_begun else api
            return await answer(scope, receive, send)
        # What the console follows, such as a deploy, may never end.
        is_consoles = scope["path"].startswith(CONSOLE)
        with drain.router.holding_up_a_stop() if is_consoles else drain.router.taking_a_request():
            return await api(scope, receive, send)

    return app
