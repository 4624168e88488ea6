"""What a rolling upgrade asks of real agents, with scripted workers."""

import asyncio
import contextlib
import importlib.resources
import re
import socket

import httpx
import pytest

from baton_agent import service
from baton_agent.api import server
from baton_agent.cli.wait import exposures, obstacles, wait
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.transport import Transport
from baton_agent.models import store
from baton_agent.models.catalogue import EVERY_SLICE
from baton_agent.models.fetching import Fetch
from baton_agent.models.record import read_record
from baton_agent.node import drain, entries, pipeline, ring, status
from baton_agent.node.folder import StateFolder
from baton_agent.state import formats
from baton_agent.state.stamp import Stamp
from tests.agent.coordinator.rig import ALL, HALF, MB, NOTHING, counted, eventually, midway
from tests.agent.models.fakes import store_model

pytestmark = pytest.mark.anyio


async def until_safe(rig):
    """As `baton wait` does. It gives what that prints."""

    async def reached():
        return not list(obstacles(report := await status.status(rig.agent.cluster))) and report

    return list(exposures(await eventually(reached)))


async def until_copied(rig):
    async def has_two_copies():
        return (await rig.status())["copies"]["short"] == []

    await eventually(has_two_copies)


async def test_a_node_that_is_stopping_warns_its_balancer_and_finishes_its_own_answers_however_long(
    cluster, monkeypatch
):
    a, _ = await cluster(ALL, NOTHING)
    await a.deploy()
    monkeypatch.setattr(drain, "NOTICE_S", 3600)
    monkeypatch.setenv("BATON_STATE", str(a.state.root))
    with server.listen("127.0.0.1:0") as listener:
        url = server.url_of(listener)
        async with (
            server.serving(a.agent, a.state, listener, None),
            httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as web,
        ):
            assert [(await web.get("/health")).status_code for _ in range(2)] == [200, 200]
            await asyncio.to_thread(wait)
            stopping = asyncio.create_task(a.agent.drain.run())
            answer = await web.get("/health")
            assert (answer.status_code, answer.json(), await a.answer()) == (503, {"status": "stopping"}, "0")
            with pytest.raises(BatonError, match="Node a is stopping"):
                await asyncio.to_thread(wait, timeout=0)
            stopping.cancel()

            monkeypatch.setattr(drain, "NOTICE_S", 0)
            monkeypatch.setattr(drain, "HANDOVER_S", 1e-3)
            stream = await a.open_stream()
            idle, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            await idle.readuntil(b"}")
            stopping = asyncio.create_task(a.agent.drain.run())
            assert await asyncio.wait_for(idle.read(), 60) == b""
            writer.close()
            assert not (await asyncio.wait([stopping], timeout=0.5))[0]
            assert str(await a.failure()) == "The node is stopping."
            await stream.aclose()
            await stopping


async def test_a_request_whose_body_was_still_arriving_when_the_node_began_to_stop_is_answered(rig, monkeypatch):
    await rig.deploy()
    monkeypatch.setattr(drain, "HANDOVER_S", 1e-3)
    router, is_sent = rig.agent.router, asyncio.Event()

    async def body():
        yield b'{"model": "alpha", "prompt": '
        await is_sent.wait()
        yield b'"count 2"}'

    async def has_arrived():
        return router.in_flight

    with server.listen("127.0.0.1:0") as listener:
        headers = {"Authorization": f"Bearer {rig.agent.key}", "Content-Type": "application/json"}
        async with (
            server.serving(rig.agent, rig.state, listener, None),
            httpx.AsyncClient(base_url=server.url_of(listener), headers=headers, trust_env=False, timeout=60) as web,
        ):
            early = asyncio.create_task(web.post("/v1/completions", content=body()))
            await eventually(has_arrived)
            stopping = asyncio.create_task(rig.agent.drain.run())
            late = await web.post("/v1/completions", json={"model": "alpha", "prompt": "count 2"})
            assert (late.status_code, late.json()["error"]["message"]) == (503, "The node is stopping.")
            assert not (await asyncio.wait([stopping], timeout=0.5))[0]
            is_sent.set()
            assert (await early).raise_for_status().json()["choices"][0]["text"] == counted(2)
            await stopping


@pytest.mark.parametrize(
    ("checks_s", "notice_s"),
    [
        ([], 0),
        ([999], 0),
        ([500, 502, 504, 506], 0),
        ([993, 995, 997, 999], 10),
        ([900, 930, 960, 990], 105),
        ([960, 990], 10),
        ([900, 901, 960, 990], 10),
    ],
)
def test_a_balancer_is_given_the_time_for_three_of_its_checks_to_fail(checks_s, notice_s):
    assert drain.notice_s(checks_s, now_s=1000) == notice_s


def test_systemd_waits_for_longer_than_a_node_does_for_its_answers():
    unit = importlib.resources.files(service).joinpath("baton.service").read_text()
    assert int(re.findall(r"TimeoutStopSec=(\d+)", unit)[0]) >= drain.LONGEST_S + 60


async def test_a_replica_takes_no_new_request_once_any_of_its_nodes_is_stopping(cluster):
    a, *_ = rigs = await cluster(HALF, HALF, ALL)
    await a.deploy(replicas=2)
    await until_copied(a)
    assert await until_safe(a) == []
    (split,) = (each for each in a.agent.router.listings.placements().values() if len(each.plan.nodes) == 2)
    entry, last = (next(rig for rig in rigs if rig.agent.cluster.id == node) for node in split.plan.nodes)
    await last.agent.drain.run()
    assert list(obstacles(await status.status(entry.agent.cluster))) == [f"Node {last.name} is stopping."]

    async def is_turned_away():
        try:
            async for _ in entries.generate_at(a.agent.cluster.mesh, split, entries.GenerateRequest(), set()):
                pass
        except ring.Interrupted as error:
            return str(error)

    assert await eventually(is_turned_away) == f"Node {last.name} is stopping."
    assert await asyncio.gather(*(entry.answer() for _ in range(3))) == ["0"] * 3


async def test_nodes_with_two_contracts_share_no_ring_and_no_request_and_nothing_fails_for_good(cluster, monkeypatch):
    a, b = await cluster(HALF, HALF)
    await a.deploy()
    (placement,) = a.agent.router.listings.placements().values()
    assert f"alpha cannot answer while {' or '.join(await a.column('node'))} is stopped." in await until_safe(a)

    async with a.agent.cluster.mesh.open(placement.entry, "generate") as stream:
        await stream.send(f"{placement.id} 99 ".encode())
        await stream.send(b"")
        assert b"of the worker contract, and a has version 99" in await stream.receive()

    answer, pids = await midway(b, 12), await a.column("pid")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "Seat", lambda **fields: ring.Seat(**fields, contract_version=99))
        patch.setattr(pipeline, "_FAILED_PAUSE_S", 0.05)
        (entry,) = (rig for rig in (a, b) if rig.agent.cluster.id == placement.entry)
        entry.agent.router.cluster.mesh.drop((b if entry is a else a).agent.cluster.id, "its link broke")

        async def is_explained():
            return "has version 99" in " ".join(obstacles(await status.status(a.agent.cluster)))

        await eventually(is_explained)
    assert (await answer, await a.column("pid")) == (counted(12), pids)


async def test_a_failed_deploy_brings_back_the_replicas_that_it_had_retired(rig):
    await rig.boot(150 * MB)
    await rig.deploy(replicas=2)
    rig.script({"load context 128": "refuse"})
    assert "lm_head.weight is missing" in await rig.try_deploy(context=128, replicas=1)
    shown = await rig.status()
    assert (shown["ready_replicas"], shown["context"], len(DesiredState(rig.state).replicas("alpha"))) == (2, 160, 2)


def test_waiting_ends_with_the_cause_when_a_replica_has_failed_for_good():
    pipelines = [{"state": "ready"}, {"state": "failed"}]
    model = {"name": "alpha", "job": None, "replicas": 2, "ready_replicas": 1, "reason": "It broke."}
    with pytest.raises(BatonError, match=r"alpha: It broke\."):
        list(obstacles({"nodes": [], "deployments": [model | {"pipelines": pipelines}]}))


async def test_waiting_goes_on_while_the_member_with_the_other_copy_is_away_and_then_names_the_only_one(cluster):
    a, b, c = await cluster(ALL, NOTHING, NOTHING)
    await a.deploy()
    await until_copied(a)
    keeper, other = (b, c) if list(b.state.copies.glob("*")) else (c, b)
    await keeper.stop()
    await a.until_sees(keeper, "left")
    (awaited,) = obstacles(await status.status(a.agent.cluster))
    assert f"unless {keeper.name} returns first" in awaited
    await other.stop()
    assert "There is only one copy of alpha, on a. No other member is up." in await until_safe(a)


def test_waiting_outlasts_the_earlier_releases_node_whose_state_must_be_migrated(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_STATE", str(tmp_path))
    state = StateFolder.locate()
    monkeypatch.setattr(formats, "FORMAT", formats.FORMAT + 1)
    with state.claim(), pytest.raises(BatonError, match="The node of the earlier release has yet to stop"):
        wait(timeout=0)
    with pytest.raises(BatonError, match="No node is running"):
        wait(timeout=0)


async def test_a_build_that_cuts_a_model_anew_strands_no_deployment_and_fetches_nothing(cluster, monkeypatch):
    a, b = await cluster(HALF, HALF)
    await a.deploy()
    await until_copied(a)
    first = store.Store(a.state.models).get("alpha")
    spans = read_record(first.path.parent).catalogue.files["weights"].spans
    receive, fetched = Fetch._receive, []

    async def receive_and_note(fetch, copy, peer, wanted, outcome):
        fetched.extend([] if fetch._is_spare else wanted)
        await receive(fetch, copy, peer, wanted, outcome)

    monkeypatch.setattr(Fetch, "_receive", receive_and_note)
    monkeypatch.setattr(store, "divide", lambda *_: {"weights": ((1, (EVERY_SLICE,)), *spans)})
    monkeypatch.setattr(store, "build_name", lambda: "later")
    monkeypatch.setattr(store.Store, "inspect", lambda *_: first.manifest)
    await a.boot(HALF)
    await until_safe(a)
    later = store.Store(a.state.models).get("alpha")
    assert (later.digest != first.digest, await a.answer()) == (True, "0 3")

    await a.deploy(context=128)
    assert ((b.state.copies / later.digest).exists(), await a.answer(), fetched) == (True, "0 3", [])


async def test_a_coordinator_that_is_rolled_back_undoes_no_deploy_and_no_undeploy(cluster, monkeypatch):
    a, b = await cluster(ALL, ALL)
    store_model(a.state, "beta")
    await a.deploy("alpha")
    await a.stop()
    (a.state.root / "baton-state.json").write_bytes(Stamp(formats.FORMAT).encode())
    with monkeypatch.context() as patch:
        patch.setattr(formats, "FORMAT", formats.FORMAT + 1)
        formats.bring_up_to_date(a.state)
    await a.boot(ALL)
    await a.undeploy("alpha")
    await a.deploy("beta")
    await b.until("ready", "beta")
    await b.agent.cluster.changes.until(lambda: list(DesiredState(b.state).all()) == ["beta"])
    placed = a.agent.router.listings.all()
    await a.stop()

    formats.revert(a.state, formats.FORMAT)
    assert list(DesiredState(a.state).all()) == ["alpha"]
    used, close = [], Transport.close

    async def close_and_keep_the_port_a_while(transport):
        await close(transport)
        used.append(address := credentials.load(a.state.mesh).listener.address)
        holder = socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):  # the session has not let it go either
            holder.bind((address.host, address.port))
        asyncio.get_running_loop().call_later(0.5, holder.close)

    with monkeypatch.context() as patch:
        patch.setattr(Transport, "close", close_and_keep_the_port_a_while)
        await a.boot(ALL)
    assert a.agent.cluster.mesh.node.endpoints == (used[0],)
    assert (list(DesiredState(a.state).all()), a.agent.router.listings.all()) == (["beta"], placed)
    assert (await a.answer(name="beta"), formats.behind_since_s(a.state.root)) == ("0", None)
