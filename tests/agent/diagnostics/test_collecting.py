"""Real agents in this process, whose coordinator collects."""

import asyncio
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton_agent.diagnostics import courier, events, gathering, pages
from baton_agent.diagnostics.delivery import GREETING, RECEIPT, Intake
from baton_agent.diagnostics.events import Logged
from baton_agent.diagnostics.pages import QUESTION, Question
from baton_agent.diagnostics.query import Query
from baton_agent.diagnostics.shelf import parsed
from baton_agent.diagnostics.store import Gathered, Store
from baton_agent.mesh.streams import StreamError
from tests.agent.coordinator.conftest import anyio_backend, cluster, rig, rigs  # noqa: F401
from tests.agent.coordinator.rig import ALL, NOTHING, eventually
from tests.agent.diagnostics.records import is_whole, own_records, record

# ruff: noqa: F811
pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(courier, "_LAST_DELIVERY_S", 20)
    monkeypatch.setattr(gathering, "_ANSWER_S", 60)
    monkeypatch.setattr(gathering, "_WHOLE_S", 600)


def say(node, text):
    node.agent.cluster.journal.record(Logged("agent", "info", text))


async def collected(collector, node_id, wanted):
    """All of a node's records, once the collector holds one that is wanted."""

    async def arrived():
        records = list(parsed(Store(collector.state.collected).lines(node_id)))
        return any(wanted(each.event) for each in records) and records

    return await eventually(arrived)


async def gather(member, folder):
    gathered = Gathered(Store(folder))
    async for page in gathering.pages(member.agent.cluster, Question(Query())):
        gathered.take(page)
    return gathered


async def latest(member, kind, count):
    answer = gathering.pages(member.agent.cluster, Question(Query(kinds=(kind,), latest=count)))
    return list(parsed([line async for page in answer for line in page.lines.splitlines()]))[-count:]


def of(records, kind):
    return [each.event for each in records if isinstance(each.event, kind)]


async def test_a_workers_death_and_last_lines_are_read_from_any_member_after_its_node_is_gone(cluster, tmp_path):
    a, b, c = await cluster(NOTHING, ALL, NOTHING)
    gone = b.agent.cluster.id
    await a.deploy()
    (pid,) = await a.column("pid")
    os.kill(pid, signal.SIGSEGV)
    await collected(a, gone, lambda event: isinstance(event, events.WorkerStarted) and event.restarts)
    await b.stop()
    gathered = await gather(c, tmp_path / "copy")
    records = list(parsed(gathered.store.lines(gone)))
    assert is_whole(records) and not gathered.gaps
    crash, stop = of(records, events.WorkerExited)
    assert (crash.pid, crash.ending, crash.signal, crash.status, crash.loaded) == (pid, "signal", "SIGSEGV", None, True)
    assert crash.last_lines == ("loading with context 160",) and stop.ending == "stopped"
    assert Logged("alpha.layers-0-5", "output", "loading with context 160") in of(records, Logged)
    happened = [each.event for each in records]
    assert not [each for each in of(records[: happened.index(crash)], events.RingChanged) if not each.ready]
    assert of(records, events.NodeStopped) == [events.NodeStopped(True, "it was asked to stop")]
    assert ("alpha", gone) in {(each.name, each.node) for each in of(records, events.RegisterName)}
    assert {each.reference for each in of(records, events.Heartbeat)} - {None} == {a.agent.cluster.id}
    seen = await collected(a, a.agent.cluster.id, lambda event: getattr(event, "state", "") == "left")
    assert (gone, "it stopped cleanly") in {(each.peer, each.reason) for each in of(seen, events.MemberChanged)}


async def test_events_are_held_while_the_collector_is_away_and_arrive_once_after_both_restart(cluster, tmp_path):
    a, b = await cluster(NOTHING, NOTHING)
    node = b.agent.cluster.id
    say(b, "before")
    await collected(a, node, lambda event: event == Logged("agent", "info", "before"))
    await a.stop()
    await b.until_sees(a, "left")
    say(b, "meanwhile")
    gathered = await gather(b, tmp_path / "copy")
    assert [each.event.text for each in parsed(gathered.store.lines(node, ["log"]))] == ["before", "meanwhile"]
    assert "The collector, a, could not be read (a has left)" in gathered.gaps[0]
    assert [each.event.text for each in await latest(b, "log", 2)] == ["before", "meanwhile"]
    await b.stop()
    await a.boot()
    await b.boot()
    say(b, "after")
    records = await collected(a, node, lambda event: event == Logged("agent", "info", "after"))
    assert is_whole(records) and [each.text for each in of(records, Logged)] == ["before", "meanwhile", "after"]
    assert [each.event.text for each in await latest(b, "log", 2)] == ["meanwhile", "after"]


async def test_a_compute_node_sends_its_own_events_but_neither_forges_nor_reads_anothers(
    cluster, monkeypatch, tmp_path
):
    monkeypatch.setattr(courier.Courier, "_has_a_way", lambda _: False)  # or its stream would displace this test's
    a, b = await cluster(NOTHING, NOTHING, compute="b")
    mesh, victim = b.agent.cluster.mesh, a.agent.cluster.id
    for service in ("journal/collected", "journal/own"):
        with pytest.raises(StreamError, match="compute node, which may not"):
            async with mesh.open(victim, service) as stream:
                await stream.send(QUESTION.dump_json(Question(Query())))
                await stream.receive()
    forged = record(1, node=victim, text="forged").line()
    renamed = replace(record(1, node=mesh.node.id, text="renamed"), name="a").line()
    async with mesh.open(victim, courier.SERVICE) as stream:
        await stream.send(forged + renamed)
        await stream.receive()
        await stream.send(GREETING)
        assert a.agent.cluster.journal.process not in RECEIPT.validate_json(await stream.receive()).marks
    b.agent.cluster.journal.name = "a"
    say(b, "unsent")
    logs = await latest(a, "log", 10)
    assert [(each.name, each.event.text) for each in logs] == [("b", "renamed"), ("b", "unsent")]
    with monkeypatch.context() as patch:
        patch.setattr(gathering, "_WHOLE_S", 0)
        assert (await gather(a, tmp_path)).gaps == ["The latest records of b could not be read: it took too long."]
    monkeypatch.setattr(b.agent.cluster.journal, "process", "x" * 100_000)  # a reader would keep it, and send it on
    assert "more than a journal holds" in (await gather(a, tmp_path)).gaps[0]


async def test_serving_and_reading_go_on_when_the_collector_hangs_or_cannot_store(rig, monkeypatch):
    loop, released, stuck = asyncio.get_running_loop(), threading.Event(), asyncio.Event()

    def hang_and_fail(*_):
        loop.call_soon_threadsafe(stuck.set)
        released.wait()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "append", hang_and_fail)
        try:
            await rig.deploy()
            await stuck.wait()
            assert await rig.answer("count 3") == "0,1,2,"
        finally:
            released.set()
        (request,) = await latest(rig, "request_finished", 1)
        assert request.event.outcome == "ok"
    assert is_whole(await collected(rig, rig.agent.cluster.id, lambda event: event == request.event))


async def test_delivery_goes_on_while_readers_wait_for_a_disk(rig, monkeypatch):
    released = threading.Event()
    with ThreadPoolExecutor(1) as readers, monkeypatch.context() as patch:
        readers.submit(released.wait)
        patch.setattr(pages, "_READERS", readers)
        try:
            say(rig, "still heard")
            await collected(rig, rig.agent.cluster.id, lambda event: getattr(event, "text", "") == "still heard")
        finally:
            released.set()


async def test_a_collector_that_breaks_off_midway_makes_no_event_show_twice(rig, monkeypatch):
    def first_page_only(*arguments, real=Store.pages):
        yield next(real(*arguments))
        raise OSError(5, "Input/output error")

    await collected(rig, rig.agent.cluster.id, lambda _: True)
    monkeypatch.setattr(Store, "pages", first_page_only)
    answer = [page async for page in gathering.pages(rig.agent.cluster, Question(Query()))]
    assert any("Input/output error" in page.gap for page in answer)
    assert is_whole(parsed(line for page in answer for line in page.lines.splitlines()))


async def test_a_node_has_one_batch_in_the_collectors_hands_however_many_streams_it_opens(rig, monkeypatch):
    monkeypatch.setattr(courier.Courier, "_has_a_way", lambda _: False)
    await rig.boot()
    mesh, taken, released = rig.agent.cluster.mesh, [], asyncio.Event()

    async def take(_, batch, *sender):
        taken.append(batch)
        await released.wait()
        return b"receipt"

    async def has_taken():
        return taken

    monkeypatch.setattr(Intake, "take", take)
    await (stream := mesh.open(mesh.node.id, courier.SERVICE)).send(b"0")
    await eventually(has_taken)
    for batch in (b"1", b"2", b"3"):
        earlier, stream = stream, mesh.open(mesh.node.id, courier.SERVICE)
        await stream.send(batch)
        with pytest.raises(StreamError, match="a later stream"):
            await earlier.receive()
    released.set()
    assert await stream.receive() == b"receipt" and taken == [b"0", b"3"]


async def test_an_event_loop_that_stood_still_says_for_how_long(rig):
    await collected(rig, rig.agent.cluster.id, lambda _: True)
    time.sleep(1.6)  # noqa: ASYNC251
    await collected(rig, rig.agent.cluster.id, lambda event: isinstance(event, events.Paused) and event.late_s > 1)


async def test_a_relays_name_that_does_not_resolve_is_recorded_once(rig, monkeypatch):
    def fail(host, *arguments, real=socket.getaddrinfo, **options):
        if host == "localhost":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host, *arguments, **options)

    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("BATON_RELAY", relay := f"localhost:{silent.getsockname()[1]}")
        monkeypatch.setattr(socket, "getaddrinfo", fail)
        await rig.boot()
        await collected(rig, rig.agent.cluster.id, lambda event: getattr(event, "outcome", "") == "unresolved")
    dials = of(own_records(rig.state.journal), events.Dialed)
    assert [(each.address, each.outcome, each.is_relay) for each in dials] == [
        (relay, "dialing", True),
        (relay, "unresolved", True),
    ]
