"""Real agents on a real mesh, with real stubs."""

import asyncio
import os
import sys
import time
from pathlib import Path

import grpc
import psutil
import pytest

from baton_agent.diagnostics.checks import examination, links, pipeline, stubs
from baton_agent.diagnostics.checks.examination import Doctor
from baton_agent.diagnostics.checks.outcome import Level
from baton_agent.mesh import transport
from baton_agent.mesh.streams import StreamError
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_agent.node.supervisor import Policy
from baton_contract.worker_pb2 import GenerateRequest, LoadRequest
from tests.agent.coordinator.rig import ALL, eventually

pytestmark = pytest.mark.anyio

LONG_S, SHORT_S = 90.0, 2.0  # the second only where something is meant to stay silent


@pytest.fixture(autouse=True)
def light(monkeypatch):
    monkeypatch.setattr(links, "_MOST_BLOCKS", 8)
    monkeypatch.setattr(links, "_HELD_ROUND_TRIP_S", LONG_S)
    monkeypatch.setattr(pipeline, "MAX_STEP_TOKENS", 32)
    monkeypatch.setattr(transport, "KNOCK_S", 0.5)
    yield
    assert not live_stubs()


def live_stubs():
    processes = psutil.process_iter(["ppid", "cmdline"])
    return [p for p in processes if p.info["ppid"] == os.getpid() and "stub" in (p.info["cmdline"] or ())]


def faulty(fault):
    return [sys.executable, str(Path(__file__).with_name("faulty_stub.py")), fault]


def doctor(rig, program=None, ahead_s=0, patience_s=LONG_S):
    return Doctor(rig.agent.cluster, rig.state, program or runtime.command(), lambda: time.time() + ahead_s, patience_s)


def node(rig):
    return rig.agent.cluster.mesh.node


def drop_large_packets(sender, receiver, monkeypatch):
    """As a tunnel with too small an MTU does. Probes still pass, so membership sees nothing wrong."""
    wire, target = sender.agent.cluster.mesh._board.transport, node(receiver).id
    send = wire.send
    monkeypatch.setattr(
        wire, "send", lambda to, lane, data: (to == target and len(data) > 3000) or send(to, lane, data)
    )


async def ring_of(rigs, patience_s=LONG_S):
    own = stubs.Stubs(rigs[0].agent.cluster.mesh, rigs[0].state, runtime.command())
    return await pipeline.check_ring(own, list(map(node, rigs)), None, patience_s)


async def test_every_host_every_link_and_the_ring_are_checked_and_only_the_wrong_clock_is_a_fault(cluster):
    a, b, c = await cluster(ALL, ALL, ALL, compute="c")
    doctor(a), doctor(c, ahead_s=3600)
    found = [outcome async for outcome in doctor(b).examine()]

    for check in ("cpu", "memory", "disk", "cards", "clock"):
        assert sorted(outcome.nodes for outcome in found if outcome.check == check) == [("a",), ("b",), ("c",)]
    by_pair = {"".join(outcome.nodes): outcome for outcome in found if outcome.check == "link"}
    assert sorted(by_pair) == ["ab", "ac", "ba", "bc", "ca", "cb"]
    for pair, outcome in by_pair.items():
        figures, expected_s = outcome.figures, 3600 * ((pair[1] == "c") - (pair[0] == "c"))
        assert abs(figures["clock_ahead_s"] - expected_s) <= figures["round_trip_s"] + 1
        assert figures["bytes_per_s"] > 0
        assert (outcome.level is Level.FAULT) == ("c" in pair)
    assert "The clock of c is 3,600 s ahead of that of a" in by_pair["ac"].cause
    assert (found[-1].check, found[-1].nodes, found[-1].level) == ("pipeline", ("b", "a", "c"), Level.OK)

    with pytest.raises(StreamError, match="compute node, which may not"):
        await examination._MEASURE.ask(c.agent.cluster.mesh, node(a).id, node(b).id)
    with pytest.raises(StreamError, match="compute node, which may not"):
        await c.agent.cluster.mesh.open(node(a).id, stubs.SEAT).receive()


async def test_a_link_that_drops_large_packets_is_named_by_its_check_and_by_the_ring(cluster, monkeypatch):
    a, b = await cluster(ALL, ALL)
    doctor(a)
    gauge = doctor(b, patience_s=SHORT_S)._gauge
    drop_large_packets(b, a, monkeypatch)
    outcome = links.judge(node(b), node(a), await gauge.measure(node(a).id))
    assert outcome.level is Level.FAULT
    assert outcome.cause.startswith("Small messages pass from b to a, but large ones do not")
    assert "MTU" in outcome.remedy

    outcome = await ring_of([a, b], SHORT_S)
    assert (outcome.level, outcome.nodes) == (Level.FAULT, ("b", "a"))
    assert "left b, and did not reach a" in outcome.cause
    assert "in the network, and not in a model" in outcome.remedy


@pytest.mark.parametrize(
    ("program", "patience_s", "words"),
    [
        (faulty("segfault"), LONG_S, "The stub worker on b was killed by SIGSEGV"),
        (faulty("freeze"), SHORT_S, "The stub worker on b did not pass on a frame"),
        ([sys.executable, "-c", "import no_such_library"], LONG_S, "No module named 'no_such_library'"),
        (["/nowhere/python"], LONG_S, "The stub worker on b could not be started"),
    ],
    ids=["segfault", "freeze", "import", "absent"],
)
async def test_a_stub_that_fails_is_blamed_on_its_host_and_not_on_the_network(cluster, program, patience_s, words):
    a, b = await cluster(ALL, ALL)
    doctor(b, program)
    outcome = await ring_of([a, b], patience_s)
    assert (outcome.level, outcome.nodes) == (Level.FAULT, ("b",))
    assert words in outcome.cause
    assert "baton verify" in outcome.remedy


async def test_one_flipped_bit_in_a_prompts_frame_is_found(cluster):
    a, b = await cluster(ALL, ALL)
    doctor(b, faulty("flip"))
    outcome = await ring_of([a, b])
    assert (outcome.level, outcome.cause) == (Level.FAULT, "A frame was changed on a or on b.")


async def test_a_dead_node_is_a_fault_a_stopped_one_a_warning_and_the_rest_is_still_checked(cluster):
    a, b, c = await cluster(ALL, ALL, ALL)
    address = node(b).endpoints[0]
    await c.stop()
    await a.until_sees(c, "left")
    await b.crash()
    found = [outcome async for outcome in doctor(a, patience_s=SHORT_S).examine()]
    dead, left = (outcome for outcome in found if outcome.check == "node" and outcome.nodes != ("a",))
    assert (dead.nodes, dead.level, left.nodes, left.level) == (("b",), Level.FAULT, ("c",), Level.WARNING)
    assert f"{address} did not answer" in dead.cause
    assert f"Let UDP through to {address}" in dead.remedy
    assert (found[-1].check, found[-1].nodes) == ("pipeline", ("a",))


async def test_the_stubs_end_when_their_asker_gives_up(cluster):
    a, b = await cluster(ALL, ALL)
    doctor(b, faulty("freeze"))
    asking = asyncio.create_task(ring_of([a, b]))
    await eventually(lambda: asyncio.to_thread(lambda: any(p.status() == psutil.STATUS_STOPPED for p in live_stubs())))
    asking.cancel()
    await asyncio.wait([asking])
    await eventually(lambda: asyncio.to_thread(lambda: not live_stubs()))


async def test_a_stub_is_confined_and_can_neither_load_nor_generate(tmp_path):
    async with stubs.running_stub("a", StateFolder(tmp_path), runtime.command(), 1) as link:
        assert "Seccomp:\t2" in await asyncio.to_thread(Path(f"/proc/{link.worker.pid}/status").read_text)
        for call in (
            link.worker.stub.Load(LoadRequest()),
            link.worker.stub.Generate(GenerateRequest(text="Hi")).read(),
        ):
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await call
            assert refusal.value.code() is grpc.StatusCode.UNIMPLEMENTED


async def test_a_stub_that_is_put_in_a_workers_place_never_makes_a_model_ready(rig, monkeypatch):
    program = faulty("none")
    monkeypatch.setattr("tests.agent.coordinator.rig.Policy", lambda _, **settings: Policy(program, **settings))
    await rig.boot(tries=1)
    assert "could not load" in await rig.try_deploy()
    assert not rig.agent.router.deployed()
