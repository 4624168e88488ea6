"""The cluster's commands, on real nodes that need no worker."""

import ssl
import subprocess

import httpx
import pytest

from baton_agent.node.folder import StateFolder
from tests.harness import Node, wait_for

ANY_PORT = ("--listen", "127.0.0.1:0")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("first")).running("--name", "first", "--mesh", "127.0.0.1:0") as node:
        yield node


def states(node):
    return {each["name"]: each["state"] for each in node.status()["nodes"]}


def test_two_commands_add_a_member_which_has_the_key_and_can_invite_and_be_revoked(first, tmp_path):
    (line,) = first.run("invite").stdout.splitlines()
    with Node(tmp_path / "second").running("--name", "second", "--join", line) as second:
        assert second.run("key").stdout == first.run("key").stdout
        assert second.client().models.list().data == []
        assert "already used" in Node(tmp_path / "late").refusal("serve", *ANY_PORT, "--join", line)
        expired = second.run("invite", "--hours", 0).stdout
        wait_for(lambda: "direct" in second.run("status").stdout and " ms" in first.run("status").stdout)
        assert "expired" in Node(tmp_path / "late").refusal("serve", *ANY_PORT, "--join", expired)
    wait_for(lambda: states(first)["second"] == "left")
    assert "second could not be asked" in first.run("models").stderr
    StateFolder(second.state).key_file.unlink()
    assert "has not reached this node" in second.refusal("key")

    with second.running("--join", line):
        wait_for(lambda: states(first)["second"] == "alive")
        assert "No node is named 'nobody'" in second.refusal("revoke", "nobody")
        assert "It knew the API key" in first.run("revoke", "second").stderr
        assert second.process.wait(60) == 1
        assert "was revoked" in second.output
    assert "was revoked" in second.refusal("serve", *ANY_PORT)
    assert "second" not in states(first)


def test_a_compute_node_has_no_key_no_api_and_no_commands(first, tmp_path):
    line, node = first.run("invite", "--role", "compute").stdout, Node(tmp_path)
    process = node.start("serve", *ANY_PORT, "--name", "hired", "--join", line)
    try:
        url = next(each for each in process.stderr if "is listening on" in each).split(" on ")[1].split(". ")[0]
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {first.key}"}, trust_env=False) as web:
            assert (web.get("/health").status_code, web.get("/v1/models").status_code) == (403, 403)
        for command in (["key"], ["status"], ["invite"], ["deploy", "m"], ["revoke", "first"], ["chat", "m", "Hi"]):
            assert "This is a compute node" in node.refusal(*command)
        assert not [path for path in tmp_path.rglob("*") if path.is_file() and first.key.encode() in path.read_bytes()]
    finally:
        process.terminate()
        process.communicate()


def health(node, trusted):
    port = node.url.rpartition(":")[2]
    return httpx.get(f"https://127.0.0.1:{port}/health", verify=ssl.create_default_context(cafile=trusted)).status_code


def test_off_loopback_the_api_is_served_over_tls_with_the_clusters_certificate(tmp_path):
    with Node(tmp_path).running("--listen", "0.0.0.0:0") as node:
        assert node.url.startswith("https://")
        trusting = ssl.create_default_context(cafile=StateFolder(tmp_path).authority)
        assert httpx.get(f"{node.url}/health", verify=trusting, trust_env=False).status_code == 200
        assert health(node, StateFolder(tmp_path).authority) == 200
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            health(node, None)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{node.url.rpartition(':')[2]}/health", trust_env=False)


def test_the_operators_own_certificate_is_used_and_a_bad_one_is_named(tmp_path):
    certificate, key, node = tmp_path / "own.pem", tmp_path / "own.key", Node(tmp_path / "state")
    subject = ["-subj", "/CN=own", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-out", certificate, "-keyout", key, *subject]
    subprocess.run(make, check=True, capture_output=True)
    assert "own.pem" in node.refusal("serve", *ANY_PORT, "--tls-cert", certificate)
    assert "absent.key: No such file" in node.refusal("serve", "--tls-cert", certificate, "--tls-key", "absent.key")
    with node.running("--tls-cert", certificate, "--tls-key", key):
        assert health(node, certificate) == 200
