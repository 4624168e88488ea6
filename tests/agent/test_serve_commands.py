"""The commands, in cases that need no worker."""

import contextlib
import signal
import socket
import sqlite3
import subprocess
import sys

import httpx
import psutil
import pytest

from baton_agent.api import server
from baton_agent.coordinator.offline import is_deployed
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.mesh.settings import default_name
from baton_agent.node.folder import StateFolder
from baton_contract import RELEASE
from tests.agent.models.fakes import MB, store_model
from tests.harness import Node, wait_for

ANY_PORT = ("--listen", "127.0.0.1:0")


@pytest.fixture
def node(tmp_path):
    store_model(StateFolder(tmp_path), "alpha")
    return Node(tmp_path)


def test_help_and_status_do_not_import_a_server(node):
    assert node.run("--version").stdout == f"baton {RELEASE}\n"
    timed = Node(node.state, baton=[sys.executable, "-X", "importtime", "-m", "baton_agent"])
    for imports in (timed.run("--help").stderr, timed.refusal("status")):
        assert "typer" in imports
        assert "fastapi" not in imports
        assert "grpc" not in imports


def test_commands_that_need_a_node_say_how_to_start_one(node):
    expected = f"Error: No node is running in {node.state}. Start one with `baton serve`.\n"
    assert node.refusal("status") == node.refusal("deploy", "alpha") == expected


def test_a_tilde_that_names_no_user_is_part_of_a_files_name(node):
    assert node.refusal("restore", "~no-such-user.tar") == "Error: ~no-such-user.tar: No such file or directory.\n"


def test_plan_shows_each_slice_without_a_node(node):
    arguments = ("plan", "alpha", "--slices", 2, "--context", 160, "--parallel", 2)
    assert [line.split() for line in node.run(*arguments).stdout.splitlines()[1:4]] == [
        ["LAYERS", "NODE", "DEVICE", "WEIGHTS", "CACHE", "OVERHEAD", "ESTIMATED"],
        ["0-2", default_name(), "CPU", "30", "MB", "9.6", "MB", "0", "B", "39.6", "MB"],
        ["3-5", default_name(), "CPU", "30", "MB", "9.6", "MB", "0", "B", "39.6", "MB"],
    ]
    second = node.json(*arguments)["slices"][1]
    assert (second["layers"], second["weights_bytes"], second["estimated_bytes"]) == ([3, 6], 30 * MB, 39_600_000)


def test_a_model_can_be_undeployed_without_a_node(node):
    DesiredState(StateFolder(node.state)).begin("alpha")
    node.run("undeploy", "alpha")
    assert not is_deployed(StateFolder(node.state), "alpha")
    assert "alpha is not deployed" in node.refusal("undeploy", "alpha")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gamma"], "The store has no model named 'gamma'. It has alpha."),
        (["/no/such/[red]\x1b[2J"], r"/no/such/[red]\x1b[2J does not exist."),
        (["alpha", "--memory", "50MB"], "--memory limits this node to 50 MB."),
        (["--slices", "2"], "Give MODEL too."),
    ],
)
def test_a_bad_serve_is_one_error_and_starts_nothing(node, arguments, words):
    (line,) = node.refusal("serve", *ANY_PORT, *arguments).splitlines()
    assert words in line
    assert not is_deployed(StateFolder(node.state), "alpha")


def test_a_busy_port_is_one_error_before_the_model_is_looked_at(node):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        (line,) = node.refusal("serve", "gamma", "--listen", address).splitlines()
    assert line.startswith(f"Error: Cannot listen on {address}: Address already in use. Stop the program")


@pytest.mark.parametrize("address", ["8000", ":8000", "localhost", "é:8000", "127.0.0.1:65536", "127.0.0.1:-1"])
def test_a_malformed_address_is_refused_with_an_example(address):
    with pytest.raises(BatonError, match=r"is not an address\. Write HOST:PORT, as in"):
        server.listen(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_connections_send_each_token_at_once(host):
    try:
        listener = server.listen(f"{host}:0")
    except BatonError as error:
        assert host == "[::1]"
        pytest.skip(f"this host has no IPv6: {error}")
    place = listener.getsockname()[:2]
    with listener, socket.create_connection(place), listener.accept()[0] as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert server.url_of(listener) == f"http://{host}:{place[1]}"


def test_state_from_a_newer_release_is_refused_untouched(node):
    database = StateFolder(node.state).database
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = database.read_bytes()
    assert "was written by a newer Baton (format 2; this one reads 1)" in node.refusal("serve", *ANY_PORT)
    assert database.read_bytes() == before


def test_a_damaged_database_is_named_with_the_remedy(tmp_path):
    StateFolder(tmp_path).database.write_text("not a database" * 100)
    with pytest.raises(BatonError, match=r"deployments\.sqlite is damaged.*Restore a backup, or delete it"):
        is_deployed(StateFolder(tmp_path), "alpha")


def test_an_empty_node_is_healthy_keeps_its_folder_to_itself_and_stops_on_ctrl_c(node):
    assert "[red]attic\\x1b[2J' cannot be a node's name" in node.refusal("serve", "--name", "[red]attic\x1b[2J")
    with node.running("--name", "attic", "--memory", "50MB"):
        with httpx.Client(base_url=node.url, trust_env=False) as http:
            assert http.get("/health").status_code == 200
            http.headers["Authorization"] = f"Bearer {node.run('key').stdout.strip()}"
            assert http.get("/v1/models").json()["data"] == []
            assert http.get("/control/status").status_code == 404
        assert StateFolder(node.state).control_socket.stat().st_mode & 0o777 == 0o600
        listening = [c.laddr for c in psutil.Process(node.process.pid).net_connections() if not c.raddr]
        assert [f"http://{host}:{port}" for host, port in listening] == [node.url]
        assert f"A node is already running in {node.state}" in node.refusal("serve", *ANY_PORT)
        assert node.run("status").stdout.splitlines()[1].split()[:3] == ["attic", "alive", "coordinator"]
        assert "--memory limits this node to 50 MB" in node.refusal("plan", "alpha")
        assert "does not fit" in node.refusal("deploy", "alpha")
        assert "no model named" in node.refusal("deploy", "caf\udce9/..")

        node.process.send_signal(signal.SIGINT)

        assert node.process.wait(60) == 0
        assert node.url in node.output
        assert node.key not in node.output
        assert "Traceback" not in node.output
    assert not StateFolder(node.state).control_socket.exists()


def test_a_node_outlives_the_disk_that_its_output_goes_to(node):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = node.start("serve", *ANY_PORT, stdout=full, stderr=subprocess.STDOUT)
    try:
        assert wait_for(lambda: process.poll() is not None or node.run("status", check=False).returncode == 0)
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()
