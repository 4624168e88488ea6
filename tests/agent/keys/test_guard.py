"""A real node's TCP port, as its clients meet it."""

import asyncio
import contextlib

import httpx
import openai
import pytest
from fastapi import FastAPI

from baton_agent.api import guard
from baton_agent.api.control import create_control_app
from baton_agent.keys.limits import DEFAULT_IN_FLIGHT
from tests.agent.coordinator.rig import eventually
from tests.agent.keys.doors import bearing, listening, status_for

pytestmark = pytest.mark.anyio

UPLOAD = (
    "/v1/files",
    "multipart/form-data; boundary=x",
    '--x\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\nSome text',
)
COMPLETION = ("/v1/completions", "application/json", '{"model": ')


@pytest.fixture
async def web(rig):
    async with listening(rig) as web:
        yield web


async def make(rig, name="ada", max_in_flight=DEFAULT_IN_FLIGHT):
    return (await rig.agent.keys.create(name, max_in_flight)).key


@contextlib.asynccontextmanager
async def half_sent(web, key, request=COMPLETION):
    """A request that the node has begun to read, and whose client hangs up at the end. Yields what the node sends."""
    (path, kind, start), url = request, web.base_url
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with contextlib.closing(writer):
        head = f"POST {path} HTTP/1.1\r\nHost: b\r\nAuthorization: Bearer {key}\r\nContent-Type: {kind}\r\n"
        writer.write(f"{head}Content-Length: 9999\r\nExpect: 100-continue\r\n\r\n".encode())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(start.encode())
        yield reader


async def until_admitted(web, key):
    async def is_admitted():
        return await status_for(web, key) == 200

    await eventually(is_admitted)


async def upload(web, key, content=b"Private"):
    reply = await web.post(
        "/v1/files", headers=bearing(key), data={"purpose": "user_data"}, files={"file": ("a.txt", content)}
    )
    return f"/v1/files/{reply.json()['id']}"


async def test_no_key_reaches_a_control_route(rig, web):
    routes = create_control_app(rig.agent, rig.agent.keys, FastAPI(), "").openapi()["paths"]
    assert {"/control/status", "/control/invite", "/control/keys/create"} <= routes.keys()
    for key in (await make(rig), rig.state.key()):
        assert await status_for(web, key) == 200
        for path, methods in routes.items():
            for method in methods:
                reply = await web.request(method, path, headers=bearing(key), json={"name": "ada", "max_in_flight": 1})
                assert reply.status_code == 404, path


async def test_slow_bodies_and_uploads_count_against_their_own_key_until_their_clients_hang_up(rig, web):
    key, other = await make(rig, max_in_flight=2), await make(rig, "bob", 1)
    for _ in range(3):
        async with half_sent(web, key), half_sent(web, key, UPLOAD):
            reply = await web.get("/v1/models", headers=bearing(key))
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert "limit of 2 requests in flight" in reply.json()["error"]["message"]
            assert [await status_for(web, other) for _ in range(5)] == [200] * 5
        await until_admitted(web, key)


async def test_the_default_limit_is_reached_exactly(rig, web):
    key = await make(rig)
    async with contextlib.AsyncExitStack() as requests:
        for _ in range(DEFAULT_IN_FLIGHT):
            await requests.enter_async_context(half_sent(web, key))
        assert await status_for(web, key) == 429


@pytest.mark.parametrize("request_", [COMPLETION, UPLOAD], ids=["json", "upload"])
async def test_a_body_that_stops_coming_gives_its_place_back(rig, web, monkeypatch, request_):
    key = await make(rig, max_in_flight=1)
    monkeypatch.setattr(guard, "BODY_SILENCE_S", 0.1)
    async with half_sent(web, key, request_) as reply:
        assert (await reply.read()).startswith(b"HTTP/1.1 408")
        assert await status_for(web, key) == 200


@pytest.mark.filterwarnings("ignore:deprecated")  # the scripted worker takes only a bare prompt
async def test_revoking_ends_that_keys_requests_with_the_cause_and_no_others(rig, web, monkeypatch):
    await rig.deploy()
    key, other = await make(rig), await make(rig, "bob", 1)

    async def begin(api_key):
        http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        client = openai.AsyncOpenAI(base_url=f"{web.base_url}/v1", api_key=api_key, http_client=http, max_retries=0)
        stream = await client.completions.create(model="alpha", prompt="for ever", stream=True)
        await anext(stream)
        return stream

    async def until_computing(sequences):
        async def has_come():
            return await rig.column("sequences") == [sequences]

        await eventually(has_come)

    doomed, spared, owners = await begin(key), await begin(other), await begin(rig.state.key())
    async with half_sent(web, key, UPLOAD) as reply:
        await rig.agent.keys.revoke("ada")
        assert (await reply.readline()).startswith(b"HTTP/1.1 401")
    with pytest.raises(openai.APIError, match="This API key was revoked"):
        await anext(doomed)
    assert "was revoked" in (await web.get("/v1/models", headers=bearing(key))).text
    assert not list(rig.state.uploads.iterdir())
    await until_computing(2)

    await rig.agent.keys.replace_cluster_key()
    with pytest.raises(openai.APIError, match="This API key was revoked"):
        await anext(owners)
    await until_computing(1)

    assert await status_for(web, other) == 429
    await spared.close()
    await until_admitted(web, other)
    await until_computing(0)


async def test_a_file_is_its_keys_alone_and_does_not_pass_with_the_name(rig, web):
    key, other = await make(rig), await make(rig, "bob")
    file, owners = await upload(web, key), await upload(web, rig.state.key())
    assert (await web.get(f"{file}/content", headers=bearing(key))).text == "Private"
    assert (await web.get(f"{file}/content", headers=bearing(other))).status_code == 404
    await rig.agent.keys.revoke("ada")
    assert (await web.get(f"{file}/content", headers=bearing(await make(rig)))).status_code == 404
    replaced = (await rig.agent.keys.replace_cluster_key()).key
    assert (await web.get(f"{owners}/content", headers=bearing(replaced))).text == "Private"


async def test_a_download_is_cut_short_by_a_revocation_and_never_looks_whole(rig, web):
    key = await make(rig)
    file = await upload(web, key, bytes(32 << 20))
    async with web.stream("GET", f"{file}/content", headers=bearing(key)) as reply:
        await rig.agent.keys.revoke("ada")
        with pytest.raises(httpx.RemoteProtocolError, match="without sending complete message body"):
            await reply.aread()
