"""`make acceptance`: the node that imported a model is lost for good, and disks hold no more than they need to."""

import contextlib
import shutil

import pytest

from tests.agent.diagnostics.report.scenes import import_tiny
from tests.agent.verification.test_deployment import rewrite
from tests.harness import wait_for
from tests.network import agents
from tests.network.agents import Machine, joined


@pytest.fixture(autouse=True)
def installed(baton, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)


def answer(machine):
    return "".join(machine.stream("tiny", "Hello", max_tokens=20, temperature=0))


def deploy(machine, *options):
    machine.run("deploy", "tiny", "--parallel", 1, *options)


def until_safe(machine):
    wait_for(lambda: machine.deployment()["copies"]["short"] == [], every_s=0.5)


def copies(*machines):
    """Each copied file's blocks, and when it was last written."""
    found = {}
    for path in (path for machine in machines for path in (machine.state / "copies").glob("*/files/*.gguf")):
        with contextlib.suppress(FileNotFoundError):
            found[path] = (path.stat().st_blocks, path.stat().st_mtime_ns)
    return found


def stored(machine):
    return {path.name: path.read_bytes() for path in machine.state.glob("models/tiny/files/*")}


def test_a_model_outlives_its_importer_and_a_second_loss_and_only_unused_copies_are_deleted(tmp_path):
    a, b, c, d = machines = [Machine(tmp_path, name) for name in "abcd"]
    with joined(machines):
        import_tiny(a)
        imported = stored(a)
        deploy(a, "--slices", 3, "--context", 2048)
        expected = answer(c)
        until_safe(c)
        a.run("undeploy", "tiny")
        assert copies(b, c, d)
        wait_for(lambda: not copies(b, c, d))

        deploy(a, "--slices", 3, "--context", 2048)
        assert "a" in {part["node"] for part in a.deployment()["slices"]}
        until_safe(c)
        a.kill()
        a.process.wait()
        shutil.rmtree(a.state)
        wait_for(lambda: "There is only one copy of" in b.run("status").stdout, every_s=1)
        print(b.run("status").stdout)
        b.run("promote", "--yes")
        assert answer(c) == expected
        until_safe(b)

        d.kill()
        b.run("revoke", "d")
        assert answer(c) == expected
        until_safe(b)
        before = copies(b, c)

    b, c = Machine(tmp_path, "b"), Machine(tmp_path, "c")
    with c.running(ready=False), b.running(ready=False):
        wait_for(lambda: c.deployment()["state"] == "ready", every_s=0.5)
        assert answer(c) == expected
        deploy(c, "--slices", 1, "--context", 1024, "--replicas", 2)
        assert answer(b) == expected

        b.run("revoke", "a")
        b.run("undeploy", "tiny")
        print(listed := b.run("models").stdout)
        assert "tiny" in listed and b.json("models")["models"][0]["only_copies"]
        deploy(b, "--slices", 2, "--context", 512)
        assert answer(c) == expected
        assert copies(b, c) == before

        assert "`baton import tiny --from-cluster`" in c.refusal("export", "tiny", "-o", tmp_path / "tiny.tar")
        assert "no model named 'huge'" in c.refusal("import", "huge", "--from-cluster")
        assert c.run("import", "TINY", "--from-cluster").stdout == "tiny\n"
        assert stored(c) == imported
        c.run("export", "tiny", "-o", tmp_path / "tiny.tar")
        [weights] = c.state.glob("models/tiny/files/*.gguf")
        rewrite(weights, bytes(weights.stat().st_size))
        c.run("import", "tiny", "--from-cluster")
        assert stored(c) == imported and not list(c.state.glob("models/.downloads/*"))
        assert answer(c) == expected

        b.run("undeploy", "tiny")
        c.run("remove", "tiny")
        assert not copies(b, c)
