"""`make acceptance`: a coordinator is lost or cut off, and an operator replaces it with the real commands."""

import shutil
import ssl

import httpx
import pytest

from tests.agent.diagnostics.report.scenes import Bundle, import_tiny, until_collected
from tests.harness import wait_for
from tests.network import agents
from tests.network.agents import Machine, joined
from tests.network.harness import Network


@pytest.fixture(autouse=True)
def installed(baton, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)


def coordinator_of(machine):
    (name,) = (node["name"] for node in machine.status()["nodes"] if node["coordinator"])
    return name


def answer(machine):
    return "".join(machine.stream("tiny", "Hello", max_tokens=20, temperature=0))


def test_the_coordinator_that_imported_the_model_and_held_a_slice_is_killed_and_replaced(tmp_path):
    a, b, c, d = (Machine(tmp_path, name) for name in "abcd")
    with joined([a, b, c]):
        import_tiny(a)
        a.run("deploy", "tiny", "--slices", 3, "--context", 2048, "--parallel", 1)
        assert {part["node"] for part in a.deployment()["slices"]} == {"a", "b", "c"}
        wait_for(lambda: a.deployment()["copies"]["short"] == [], every_s=0.5)
        expected, exported, key = answer(c), a.run("authority").stdout, a.key
        assert "a, is alive" in b.refusal("promote", "--yes")

        a.kill()
        a.process.wait()
        # Until it returns, nothing can be had from its disk.
        disk = shutil.move(a.state, tmp_path / "elsewhere")
        asked = b.refusal("promote")
        print(asked)
        assert "Its deployments go on: tiny." in asked and "Nothing was changed" in asked
        assert coordinator_of(b) == "a"
        assert b.run("promote", input="yes\n").stdout == "b is now the coordinator.\n"
        assert coordinator_of(c) == "b"
        assert answer(c) == expected
        assert {part["node"] for part in c.deployment()["slices"]} <= {"b", "c"}
        assert "b, is alive" in c.refusal("promote", "--yes")
        until_collected(b, "request_finished", "c")

        # The copies are enough to deploy it afresh, with no worker from before.
        c.run("deploy", "tiny", "--slices", 2, "--context", 1024, "--parallel", 1)
        assert answer(b) == expected

        invite = c.run("invite").stdout.strip()
        with d.running("--name", "d", "--join", invite, "--listen", "0.0.0.0:0"):
            url = f"https://localhost:{d.url.rpartition(':')[2]}/v1/models"
            trusting = ssl.create_default_context(cadata=exported)
            listed = httpx.get(url, verify=trusting, headers={"Authorization": f"Bearer {key}"}, trust_env=False)
            assert listed.status_code == 200

            shutil.move(disk, a.state)
            with Machine(tmp_path, "a").running() as again:
                wait_for(lambda: coordinator_of(again) == "b")
                assert answer(again) == expected
                assert "steps down" in again.output
                assert "Node a" in Bundle.of(c).title
                again.run("revoke", "c")
                assert c.process.wait(60) != 0
            wait_for(lambda: (d.state / "authority.pem").read_text() == b.run("authority").stdout != exported)
            assert httpx.get(url, verify=trusting, trust_env=False).status_code == 401


def test_members_behind_nat_are_promoted_on_both_sides_of_a_cut_and_one_is_left(tmp_path):
    with Network() as network:
        relay = Machine(tmp_path, "relay", network.host("relay"))
        a, b, c, d = machines = [Machine(tmp_path, name, network.host(name, nat=True)) for name in "abcd"]
        with joined(machines, relay=relay):
            a.kill()
            d.host.cut()
            assert "not a majority" in d.run("promote", "--yes").stderr
            b.run("promote", "--yes")
            d.run("revoke", "a")
            assert [coordinator_of(each) for each in (b, c, d)] == ["b", "b", "d"]
            d.host.heal()
            wait_for(lambda: all(each.states() == dict.fromkeys("bcd", "alive") for each in (b, c, d)))
            assert [coordinator_of(each) for each in (b, c, d)] == ["b"] * 3
            until_collected(b, "heartbeat", "relay")
            d.run("invite")
