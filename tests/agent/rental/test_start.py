"""The start script and ssh, really run, with a stand-in for the agent."""

import subprocess
import time

import pytest

from baton_agent.cli import shell
from baton_agent.diagnostics.ssh import operators_environment, ssh_command
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.rental import start
from baton_agent.rental.clock import Clock
from baton_agent.rental.package import read_package
from baton_agent.rental.remote import Remote, Unreachable
from baton_agent.rental.vast import Vast
from tests.agent.rental.conftest import AGENT, write_package
from tests.agent.rental.containers import Hosts
from tests.agent.rental.provider import BAD_GATEWAY, KEY
from tests.harness import wait_for
from tests.network.harness import Network

COLLECTOR = f"baton-send-{'a' * 64}@collector.example:7448"
TEXTS = {
    "QUOTES": "it's \"so\" \\ '",
    "LINES": "one\n\nexport BATON_NAME=other\r\n\n",
    "COMMANDS": "$(touch /root/ran) `touch /root/ran`; $HOME !! -p 80:80",
    "EMPTY": "",
    "text": "a=b=🙂щ猫",
    "LONG": "x" * 15_000,
}


class BriskClock(Clock):
    def sleep(self, span_s):
        time.sleep(span_s / 10)


@pytest.fixture
def clock():
    return BriskClock()


@pytest.fixture
def hosts(provider, tmp_path):
    with Network() as network, Hosts(provider, network, tmp_path) as hosts:
        yield hosts


@pytest.mark.parametrize(("interpreter", "by_url"), [("/bin/sh", False), ("/bin/bash", True)])
def test_a_node_gets_its_settings_as_text_survives_a_restart_and_gives_up_its_logs(
    operator, provider, hosts, interpreter, by_url
):
    hosts.shell, provider.package = interpreter, operator.package
    way = ["--package-url", f"{provider.url}/package.tar?a=$(b)&c='[d]'"] * by_url
    operator.up("--collector", COLLECTOR, *way, *(f"--env={name}={text}" for name, text in TEXTS.items()))
    (rental,) = provider.ours
    root = rental.container.folder / "root"
    given = dict(pair.split("=", 1) for pair in (root / "environment").read_bytes().decode().split("\0") if pair)
    ours = {"NAME": rental.name, "RELAY": "relay.example:7447", "RUN": "the-run", "COLLECTOR": COLLECTOR}
    assert given.items() >= (TEXTS | {f"BATON_{name}": value for name, value in ours.items()}).items()
    assert given["BATON_JOIN"].startswith("baton1_secret1_")
    assert "CONTAINER_API_KEY" not in given
    assert KEY not in rental.settings
    assert not (root / "ran").exists()
    assert "baton1_" not in "".join([*rental.container.command_lines(), rental.container.log.read_text()])
    assert len(rental.order["onstart"]) < 3700  # with room for a longer address

    (root / "environment").unlink()
    rental.container.restart()
    wait_for((root / "environment").exists)
    assert (root / "installs").read_text() == "installed\n"
    target = shell._find_host(StateFolder(operator.state), rental.name, None)
    _, *words = ssh_command(target, ["hostname; env"])
    login = ["ssh", "-F", "/dev/null", "-oSendEnv=VAST_*", *words]
    seen = subprocess.check_output(login, env=operators_environment(), stdin=subprocess.DEVNULL, text=True)
    assert f"host-{rental.id}" in seen
    assert "VAST_URL" in seen
    assert KEY not in seen

    with (root / "part").open("wb") as part, pytest.raises(Unreachable, match="cut short"):
        Remote(operator.state / "rentals", operator.record[0]).copy("echo some; kill -9 $$", part)

    operator.run("down")
    saved = operator.saved(rental)
    assert saved["journal.jsonl"] == "started\nstarted\nstopped\n"
    assert "a worker's words" in saved["node.log"]
    assert "serving" in saved["container.log"]
    with pytest.raises(BatonError, match="not running"):
        shell._find_host(StateFolder(operator.state), rental.name, None)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("hash", "SHA-256 is not that of --package"),
        ("key", "could not destroy itself"),
        ("piece", "settings arrived damaged"),
        ("node", "ended with status 2 .*Error: no card"),
    ],
)
def test_a_machine_says_why_it_cannot_start_and_runs_nothing_unchecked(operator, provider, hosts, fault, words):
    provider.package = operator.package
    if fault == "hash":
        provider.package = write_package(hosts.folder / "other.tar", agent=AGENT + "# changed")
    hosts.withheld = {"key": ["CONTAINER_API_KEY"], "piece": ["RENTAL_2"]}.get(fault, ())
    with pytest.raises(BatonError, match=words):
        operator.up("--package-url", f"{provider.url}/package.tar", "--replacements", 0, "--env", "DIE=no card")
    (rental,) = provider.created
    assert (rental.container.folder / "root/installs").exists() == (fault == "node")
    assert "baton: " in operator.saved(rental)["node.log"]
    assert not provider.ours


@pytest.mark.parametrize("limit", ["DEADLINE", "SPAN"])
def test_a_machine_that_never_got_its_package_destroys_itself_and_insists(operator, provider, hosts, clock, limit):
    vast = Vast.from_environment(clock)
    outfit = start.Outfit(read_package(operator.package), None, {}, start.IMAGE, 8, vast.url, "ssh-ed25519 AAAA")
    vast.create(1, outfit.order("label", "name", "invite", clock.now_s(), clock.now_s() + 3600))
    vast.instances([]), vast.instances([])
    (rental,) = provider.ours
    wait_for((rental.container.folder / "root/baton-rental/output.log").exists)
    assert provider.ours
    # As after an hour in which it was stopped, or one that its slow clock missed.
    script = rental.container.folder / "root/onstart.sh"
    (line,) = (line for line in script.read_text().splitlines() if line.startswith(f"{limit}="))
    rental.container.stop()
    later = script.read_text().replace(line, f"{limit}={int(line.partition('=')[2]) - 3601}")
    script.write_text(later.replace("sleep 4", "sleep 0.1"))
    provider.faults["destroy"] = [BAD_GATEWAY] * (limit == "DEADLINE")
    rental.container.restart()
    wait_for(lambda: not provider.ours)
    assert not provider.faults["destroy"]
    assert rental.key not in rental.container.log.read_text()
