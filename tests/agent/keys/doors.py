"""A rig's real listeners, and clients for them."""

import contextlib

import httpx

from baton_agent.api import server


@contextlib.asynccontextmanager
async def listening(rig):
    """A client of the rig's TCP port."""
    with server.listen("127.0.0.1:0") as listener:
        async with (
            server.serving(rig.agent, rig.state, listener, None),
            httpx.AsyncClient(
                base_url=server.url_of(listener),
                verify=False,
                trust_env=False,
                timeout=90,
                limits=httpx.Limits(max_connections=None),
            ) as web,
        ):
            yield web


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


async def status_for(web, key):
    return (await web.get("/v1/models", headers=bearing(key))).status_code
