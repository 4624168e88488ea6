"""`make acceptance`: each fault befalls a real cluster, and the bundle's summary must name it and nothing else."""

import contextlib
import os
import re
import shutil
import signal
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from baton_agent.diagnostics.events import ReplyDelayed
from baton_agent.node.folder import StateFolder
from tests.agent.diagnostics.records import own_records
from tests.agent.diagnostics.report.scenes import Bundle, deploy_tiny, import_tiny, until_collected
from tests.harness import wait_for
from tests.killing import small_disk, small_memory
from tests.network import agents
from tests.network.agents import NO_ROOM, Machine, joined, on_loopback
from tests.network.harness import CLEAR, Network
from tests.network.wire import Shape

# A node whose probes pass, and whose larger messages are lost: the table of names travels in those.
DEAF_TO_NAMES = """
from baton_agent.cli.main import main
from baton_agent.membership.driver import Cluster

async def lose(cluster, stream):
    await stream.receive()

Cluster._receive_bulk = lose
main()
"""


@pytest.fixture(scope="module", autouse=True)
def site_packages(baton):
    """Chooses the nodes' program, and gives the folder of their workers' libraries."""
    installed = Path(baton[0]).parents[1].glob("lib/baton/*/runtime/lib/python3.*/site-packages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(agents, "BATON", baton)
        yield next(installed, Path(sysconfig.get_path("platlib"))).resolve()


@pytest.fixture
def network():
    with Network() as network:
        yield network


def on_hosts(network, folder, names, **options):
    return [Machine(folder, name, network.host(name, **options)) for name in names]


def destroy(machine):
    """As a container is."""
    machine.kill()
    machine.process.wait()
    shutil.rmtree(machine.state)


def until_all_alive(machines):
    wait_for(lambda: all({*machine.states().values()} == {"alive"} for machine in machines))


def late_replies(machine):
    return sum(isinstance(record.event, ReplyDelayed) for record in own_records(StateFolder(machine.state).journal))


@contextlib.contextmanager
def collecting(machine, address):
    """Gives the settings that `baton collector` prints."""
    with machine.start("collector", "--listen", address) as process:
        try:
            yield dict(process.stdout.readline().strip().split("=", 1) for _ in range(2))
        finally:
            process.kill()


def test_a_run_with_requests_an_undeploy_a_restart_and_a_revocation_is_healthy(tmp_path):
    with on_loopback(tmp_path, ["a", "b", "c"]) as cluster:
        a, b, c = cluster.values()
        deploy_tiny(a, 3)
        assert list(b.stream("tiny", "Hello", max_tokens=20))
        a.run("undeploy", "tiny")
        c.process.terminate()
        c.process.wait()
        with Machine(tmp_path, "c").running() as again:
            until_all_alive([a, b, again])
            a.run("revoke", "c")
            again.process.wait()
        bundle = Bundle.of(b)
    assert bundle.title == "# Healthy: nothing went wrong."
    assert bundle.causes == []
    times = [event["time"] for event in bundle.lines("timeline.jsonl")]
    assert times == sorted(times)
    assert len(times) == sum(len(bundle.lines(f"nodes/{name}/events.jsonl")) for name in "abc")
    assert Bundle.of(a).causes == []  # from its files, now that all have stopped


def test_a_restart_of_the_only_worker_node_and_a_refused_redeploy_leave_no_fault_and_no_stale_trouble(tmp_path):
    with on_loopback(tmp_path, ["a", "b"], founder=NO_ROOM) as cluster:
        a, b = cluster.values()
        deploy_tiny(a, 1)
        b.process.terminate()
        b.process.wait()
        until_collected(a, "deployment_changed", "a", '"troubled"')
        down = Bundle.of(a)
        with Machine(tmp_path, "b").running():
            wait_for(lambda: a.deployment()["state"] == "ready")
            a.refusal("deploy", "tiny", "--slices", 99)
            assert list(a.stream("tiny", "Hello", max_tokens=4))
            back = Bundle.of(a)
    assert down.title == "# Healthy, but a deployment is not answering."
    assert back.title == "# Healthy, but a deploy failed."
    assert "Not answering" not in back.lead


def test_a_segmentation_fault(tmp_path):
    with on_loopback(tmp_path, ["a", "b"], founder=NO_ROOM) as cluster:
        a = cluster["a"]
        os.kill(deploy_tiny(a, 2)["pid"], signal.SIGSEGV)
        assert list(a.stream("tiny", "Hello", max_tokens=20))
        bundle = Bundle.of(a)
    bundle.says_only(
        r"The worker on node b for layers \d-3 of tiny crashed with a segmentation fault .*", "b", "verify"
    )
    assert "It was over " in bundle.lead


def test_a_worker_killed_for_memory(tmp_path):
    with small_memory(128 * 1024) as confine, on_loopback(tmp_path, ["a", "b"], founder=NO_ROOM) as cluster:
        a = cluster["a"]
        confine(deploy_tiny(a, 1)["pid"])
        list(a.stream("tiny", "ab" * 800, max_tokens=4))
        until_collected(a, "worker_exited", "b")
        bundle = Bundle.of(a)
    bundle.says_only("The worker on node b for layers 0-3 of tiny ran out of memory, .*", "b", "--context")


def test_an_import_error_at_load(tmp_path, site_packages):
    a, b = Machine(tmp_path, "a"), Machine(tmp_path, "b")
    # In b's own view of the files, part of one of the runtime's libraries is missing.
    b.baton = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs tmpfs "$0" && exec "$@"',
        site_packages / "numpy/_core",
        *b.baton,
    ]
    with joined([a, b], founder=NO_ROOM):
        import_tiny(a)
        assert "Error" in a.refusal("deploy", "tiny")
        b.process.terminate()
        b.process.wait()
        shutil.rmtree(b.state)
        bundle = Bundle.of(a)
    bundle.says_only(
        "The worker on node b for layers 0-3 of tiny met an import error at load: .*numpy.*", "b", "verify"
    )
    assert "Consequence: A deploy of tiny failed" in bundle.summary


def test_a_node_killed(tmp_path):
    with on_loopback(tmp_path, ["a", "b", "c"]) as cluster:
        a, b, c = cluster.values()
        deploy_tiny(a, 3)
        destroy(c)
        assert list(b.stream("tiny", "Hello", max_tokens=20))
        until_collected(a, "knocked", "a")
        bundle = Bundle.of(b)
    bundle.says_only("Node c was killed: .*", "c", "baton revoke c")
    assert "Uncertain" not in bundle.lead
    assert "Consequence: The slices of tiny were moved." in bundle.summary
    assert re.search(
        r"The view of [ab]: . listed c as dead.*\n- The view of c: c recorded nothing from", bundle.summary
    )


def test_the_coordinator_killed_is_named_by_a_member_by_a_collector_and_by_its_own_files(tmp_path):
    collector, a, b = (Machine(tmp_path, name) for name in ("collector", "a", "b"))
    with collecting(collector, "127.0.0.1:0") as addresses:
        for machine in (a, b):
            machine.environment["BATON_COLLECTOR"] = addresses["BATON_COLLECTOR"]
        with joined([a, b]):
            until_collected(collector, "heartbeat", "a")
            a.kill()
            until_collected(collector, "knocked", "b")
            laptop = Machine(tmp_path, "laptop")
            bundles = [Bundle.of(each) for each in (b, a, collector)]
            bundles.append(Bundle.of(laptop, "--collector", addresses["BATON_COLLECTOR_READ"]))
    for bundle in bundles:
        bundle.says_only("Node a was killed: .*", "a", "Start it again")
        everything = b"".join(bundle.files.values())
        assert not any(address[-20:].encode() in everything for address in addresses.values())
    assert "Missing: The collector, a, could not be read" in bundles[0].lead


def test_a_partition_is_told_from_a_death_once_the_evidence_can(tmp_path, network):
    a, b, c = machines = on_hosts(network, tmp_path, "abc")
    with joined(machines):
        c.host.cut()
        wait_for(lambda: a.states()["c"] == b.states()["c"] == c.states()["a"] == c.states()["b"] == "dead")
        deploy_tiny(a, 1)
        outside, inside = Bundle.of(a), Bundle.of(c)
        registered_s = time.monotonic()
        wait_for(lambda: time.monotonic() > registered_s + 20)  # a name that is this late is missing
        c.host.heal()
        until_all_alive(machines)
        until_collected(a, "register_name", "c")
        healed = Bundle.of(b)
    outside.says_only("Node c went silent: .* or cut off by a partition.", "c", "network")
    assert "Uncertain: The evidence cannot tell" in outside.lead
    inside.says_only("A network partition seems to have cut node c off: it lost a and b at once.", "c", "network")
    healed.says_only("A network partition cut node c off from a and b.", "c", "network")
    assert "Uncertain" not in healed.lead


def test_a_frozen_node_is_not_called_a_partition(tmp_path):
    with on_loopback(tmp_path, ["a", "b"]) as cluster:
        a, b = cluster.values()
        with b.frozen():
            until_collected(a, "knocked", "a")
        until_all_alive([a, b])
        Bundle.of(a).says_only(r"Node b was frozen for [\d.]+ s.", "b", "suspended")


def test_a_relay_whose_line_holds_messages(tmp_path, network):
    (relay,), machines = on_hosts(network, tmp_path, ["relay"]), on_hosts(network, tmp_path, "abc", nat=True)
    with joined(machines, relay=relay):
        relay.host.reshape(Shape(delay_ms=600))
        wait_for(lambda: all(late_replies(machine) >= 6 for machine in machines))
        relay.host.reshape(CLEAR)
        until_all_alive(machines)
        bundle = Bundle.of(machines[0])
    bundle.says_only(r"The relay held messages for up to [\d.]+ s.", "relay", "link of relay")


def test_a_relay_that_holds_messages_by_freezing(tmp_path, network):
    (relay,), (a, b) = on_hosts(network, tmp_path, ["relay"]), on_hosts(network, tmp_path, "ab", nat=True)
    with joined([a, b], relay=relay):
        with relay.frozen():
            wait_for(lambda: a.states()["b"] == b.states()["a"] == "dead")
            during = Bundle.of(a)
        until_all_alive([a, b])
        until_collected(a, "paused", "relay")
        after = Bundle.of(a)
    during.says_only("The relay stopped passing messages to and from a.", "relay", "is running")
    after.says_only(r"The relay held messages: it was frozen for [\d.]+ s.", "relay", "suspended")
    assert "Consequence: a and b lost each other" in after.summary


def test_a_relays_host_name_that_never_resolves(tmp_path, network):
    a, b = on_hosts(network, tmp_path, "ab")
    b.environment["BATON_RELAY"] = "relay.invalid:7447"
    with joined([a, b]):
        until_collected(a, "dialed", "b", '"unresolved"')
        Bundle.of(a).says_only("The name relay.invalid does not resolve on node b.", "b", "/etc/hosts")


def test_a_node_that_never_joins_since_the_name_in_its_invite_never_resolves(tmp_path, network):
    collector, a, b = on_hosts(network, tmp_path, ["collector", "a", "b"])
    with (
        collecting(collector, f"{collector.host.address}:7448") as addresses,
        a.running("--name", "a", "--mesh", "0.0.0.0:7447", "--advertise", "hub.invalid:7447"),
    ):
        b.environment["BATON_COLLECTOR"] = addresses["BATON_COLLECTOR"]
        assert "does not resolve" in b.refusal("serve", "--name", "b", "--join", a.run("invite").stdout.strip())
        bundles = [Bundle.of(b), Bundle.of(a, "--collector", addresses["BATON_COLLECTOR_READ"])]
    for bundle in bundles:
        bundle.says_only("The name hub.invalid does not resolve on node b.", "b", "/etc/hosts")
        assert "Consequence: Node b could not join" in bundle.summary


def test_a_deployments_name_that_never_reaches_a_nodes_table(tmp_path):
    a, b = Machine(tmp_path, "a"), Machine(tmp_path, "b")
    b.baton = [sys.executable, "-c", DEAF_TO_NAMES]
    b.environment["BATON_MEMORY"] = NO_ROOM[1]
    with joined([a, b]):
        deploy_tiny(a, 1)
        assert b.status()["deployments"] == []
        bundle = wait_for(lambda: time.sleep(8) or ((each := Bundle.of(a)).causes and each))
    bundle.says_only("The name of the deployment tiny never resolved on node b: .*", "b", "baton doctor")


@pytest.mark.parametrize("victim", ["a", "b"], ids=["coordinator", "member"])
def test_a_full_disk(tmp_path, victim):
    with small_disk(tmp_path / "small", 200 * 2**20) as leave:
        a, b = machines = [Machine(tmp_path / "small" if name == victim else tmp_path, name) for name in "ab"]
        for machine in machines:
            machine.environment["TMPDIR"] = str(tmp_path)
        with joined(machines) as cluster:
            deploy_tiny(a, 2)
            leave(0)
            wait_for(lambda: "full" in cluster[victim].run("events", "--kind", "disk_changed").stdout)
            assert list(b.stream("tiny", "Hello", max_tokens=20))
            if victim == "a":
                assert "disk is full" in a.refusal("undeploy", "tiny")
            for machine in machines:
                Bundle.of(machine).says_only(f"The disk of node {victim} is full.", victim, "Make room")
