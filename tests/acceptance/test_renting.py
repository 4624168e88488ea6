"""`make acceptance`: a rented machine behind NAT installs the package, joins through the relay, and serves."""

import json
from pathlib import Path

from baton_agent.rental.clock import Clock
from tests.acceptance.packages import artifact
from tests.agent.rental.containers import Hosts
from tests.agent.rental.provider import AFTER_TAKING_EFFECT, KEY, Provider
from tests.harness import Node, wait_for
from tests.models import SMOL, download
from tests.network import agents
from tests.network.harness import Network


def test_a_rented_machine_installs_joins_serves_and_is_destroyed_after_its_logs_are_saved(baton, tmp_path, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)
    with (
        Network() as network,
        Provider(Clock()) as provider,
        Hosts(provider, network, tmp_path, lambda name: network.host(name, nat=True)),
    ):
        relay = agents.Machine(tmp_path, "relay", network.host("relay"))
        home = agents.Machine(tmp_path, "home", network.host("home", nat=True))
        # The commands run out here, where the provider is, and reach the node through its folder.
        operator = Node(home.state, baton=baton, environment=provider.environment)
        provider.add_strangers(map(str, range(30)))
        provider.vanished, provider.fates = {1}, ["offline"]
        provider.faults["create"] = [None, None, AFTER_TAKING_EFFECT]
        with agents.joined([home], "--run", "trial", relay=relay):
            terms = ("--max-price", 1, "--hours", 1, "--package", artifact(), "--env", "BATON_MEMORY=4GB", "--yes")
            print(operator.run("rent", "up", *terms).stderr)
            (rental,) = provider.ours
            (node,) = (each for each in home.status()["nodes"] if each["name"] == rental.name)
            assert (node["state"], node["role"], node["path"]) == ("alive", "compute", "relayed")

            home.run("import", download(SMOL), "--name", "smol")
            home.run("deploy", "smol", "--slices", 2, "--context", 256, "--parallel", 1)
            assert [part["node"] for part in home.deployment()["slices"]] == ["home", rental.name]
            assert "Paris" in "".join(home.stream("smol", "What is the capital of France?", temperature=0))

            inside = operator.run("shell", "smol", 1, "-c", "hostname; baton --version; cat /proc/*/environ; true")
            assert f"host-{rental.id}\nbaton " in inside.stdout
            assert "BATON_MEMORY=4GB" in inside.stdout
            assert KEY not in inside.stdout
            rental.container.restart()
            wait_for(lambda: rental.container.log.read_text().count("is listening on") == 2)
            print(operator.run("rent", "list").stdout)

            print(operator.run("rent", "down").stderr)
            assert (len(provider.instances), provider.offences) == (30, [])
            assert list(home.states()) == ["home"]
            failed, served = operator.json("rent", "list")
    assert (Path(failed["logs"]) / "host.log").exists()
    saved = {path.name: path.read_text() for path in Path(served["logs"]).iterdir()}
    for name in ("journal.jsonl", "collected.jsonl"):
        events = [event for event in map(json.loads, saved[name].splitlines()) if "kind" in event]
        assert {event["run"] for event in events} == {"trial"}
        assert [event["kind"] for event in events].count("node_started") == 2
    assert "node_stopped" in saved["journal.jsonl"]
    assert "smol.layers-" in saved["node.log"]
    assert "is listening on" in saved["container.log"]
    assert not any(secret in text for text in saved.values() for secret in (KEY, "baton1_"))
