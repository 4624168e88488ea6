"""Who may have what of the console, on a real node's TCP port."""

import re
from importlib import resources

import pytest

from baton_agent.console.routes import LENT_ROUTES, PREFIX
from tests.agent.coordinator.rig import ALL
from tests.agent.keys.doors import bearing, listening

pytestmark = pytest.mark.anyio


@pytest.fixture
async def web(rig):
    async with listening(rig) as web:
        yield web


def nonce_of(reply):
    return re.search(r"script-src 'nonce-([\w-]+)';", reply.headers["content-security-policy"])[1]


async def test_the_page_is_a_refusal_without_the_key_and_holds_nothing_of_the_cluster(rig, web):
    replies = [await web.get("/"), await web.get("/console", headers=bearing("wrong"))]
    replies.append(await web.get("/console/", headers=bearing(rig.state.key())))
    assert [reply.status_code for reply in replies] == [401, 401, 200]
    assert len(set(map(nonce_of, replies))) == 3
    (text,) = {reply.text.replace(nonce_of(reply), "") for reply in replies}
    assert rig.state.key() not in text
    assert rig.name not in text
    policy = replies[0].headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


async def test_a_compute_node_tells_a_browser_where_the_console_is_and_refuses_all_else(cluster):
    member, compute = await cluster(ALL, ALL, compute="b")
    async with listening(compute) as web:
        web.headers.update(bearing(member.state.key()))
        reply = await web.get("/")
        assert (reply.status_code, reply.headers["content-type"]) == (403, "text/html; charset=utf-8")
        assert "The console is on every member" in reply.text
        assert f'<style nonce="{nonce_of(reply)}">' in reply.text
        assert "<script" not in reply.text
        for path in ("/metrics", "/v1/models", f"{PREFIX}session", f"{PREFIX}status"):
            assert "This is a compute node" in (await web.get(path)).json()["error"]["message"]


async def test_every_route_but_health_needs_a_key(rig, web):
    described = (await web.get("/openapi.json", headers=bearing(rig.state.key()))).json()["paths"]
    routes = {(method.upper(), path) for path, methods in described.items() for method in methods}
    assert {("POST", "/v1/fine_tuning/jobs"), ("GET", "/v1/files"), ("GET", "/health")} <= routes
    routes |= {("GET", "/metrics"), ("GET", "/openapi.json"), ("POST", "/"), ("POST", "/health")}
    assert [each for each in routes if (await web.request(*each)).status_code != 401] == [("GET", "/health")]


async def test_only_a_header_carries_the_key_and_no_other_site_is_allowed_to_send_it(rig, web):
    key = rig.state.key()
    for route in ("session", *LENT_ROUTES):
        reply = await web.get(PREFIX + route, params={"key": key}, headers={"Cookie": f"baton-key={key}"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    asking = {"Origin": "http://elsewhere.test", "Access-Control-Request-Headers": "authorization"}
    assert "access-control-allow-origin" not in (await web.options(f"{PREFIX}undeploy", headers=asking)).headers
    assert "set-cookie" not in (await web.get(f"{PREFIX}session", headers=bearing(key))).headers


async def test_a_named_key_administers_nothing_and_no_key_gets_an_invite_or_another_key(rig, web):
    client, admin = bearing((await rig.agent.keys.create("ada", 4)).key), bearing(rig.state.key())
    assert (await web.get(f"{PREFIX}session", headers=client)).json() == {"admin": False}
    assert (await web.get(f"{PREFIX}session", headers=admin)).json() == {"admin": True}
    for route in LENT_ROUTES:
        for method in ("GET", "POST"):
            reply = await web.request(method, PREFIX + route, headers=client, json={"name": "alpha"})
            assert (reply.status_code, reply.json()["error"]["code"]) == (403, "admin_only")
    for route in ("invite", "remove", "revoke", "keys/replace", "status/%2e%2e/invite"):
        assert (await web.post(PREFIX + route, headers=admin, json={"name": "alpha"})).status_code == 404
    assert not await rig.statuses()


async def test_the_cluster_key_gets_the_control_routes_with_their_refusals(rig, web):
    web.headers.update(bearing(rig.state.key()))
    assert [model["name"] for model in (await web.get(f"{PREFIX}models")).json()["models"]] == ["alpha", "beta"]
    refused = await web.post(f"{PREFIX}plan", json={"name": "gamma"})
    assert (refused.status_code, "no model named 'gamma'" in refused.text) == (409, True)
    assert (await web.get(f"{PREFIX}failures")).json() == []


def test_no_file_makes_markup_from_text_or_names_another_site():
    for file in (resources.files("baton_agent.console") / "static").iterdir():
        text = file.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|https?://", text), file.name
