"""`baton doctor`, as an operator runs it."""

import asyncio
import json
import socket

import pytest

from baton_agent.cli.doctor import doctor
from baton_agent.errors import BatonError
from tests.harness import Node


def test_with_no_node_it_checks_the_host_and_a_stub_and_fails_for_ports_that_are_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        api, mesh = (f"127.0.0.1:{each.getsockname()[1]}" for each in (tcp, udp))
        node = Node(tmp_path, environment={"BATON_LISTEN": api})
        result = node.run("doctor", "--mesh", mesh, "--json", check=False)
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (1, False)
    levels = {check["check"]: check["level"] for check in report["checks"]}
    assert levels.keys() == {"ports", "cpu", "memory", "disk", "cards", "clock", "link", "pipeline"}
    assert (levels["link"], levels["pipeline"]) == ("skipped", "ok")
    first, second = (check for check in report["checks"] if check["check"] == "ports")
    assert (first["level"], api in first["cause"], "--listen" in first["remedy"]) == ("fault", True, True)
    assert (second["level"], mesh in second["cause"]) == ("fault", True)
    assert f"faults. The first: Cannot listen on {api}" in result.stderr


def test_a_wrong_setting_is_a_fault_in_the_report_and_the_host_is_still_checked(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BATON_STATE", str(tmp_path))
    monkeypatch.setenv("BATON_MEMORY", "lots")
    with pytest.raises(BatonError, match=r"BATON_MEMORY .*'lots' is not a size"):
        doctor(as_json=True)
    printed = capsys.readouterr()
    levels = {check["check"]: check["level"] for check in json.loads(printed.out)["checks"]}
    assert (levels["settings"], levels["pipeline"], printed.err) == ("fault", "ok", "")


@pytest.mark.anyio
async def test_a_member_that_is_still_starting_is_not_taken_for_one_that_is_stopped(rig, monkeypatch, capsys):
    await rig.stop()
    monkeypatch.setenv("BATON_STATE", str(rig.state.root))
    with rig.state.claim():
        await asyncio.to_thread(doctor, as_json=True)
    checks = {check["check"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert (checks["link"]["cause"], checks["pipeline"]["level"]) == ("This node is still starting.", "ok")
