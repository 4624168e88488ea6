"""`baton doctor`, as an operator runs it."""

import json
import socket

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
