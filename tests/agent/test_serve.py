"""Real nodes with real workers, on a host that does what it can to get in their way."""

import os
import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from baton_agent.mesh.settings import default_name
from baton_agent.node.folder import StateFolder
from tests.agent.models.fakes import store_model
from tests.harness import Node, wait_for
from tests.parity.tiny import save_model

PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}


def answer(node):
    reply = node.client().chat.completions.create(**QUESTION)
    assert reply.usage.completion_tokens > 1
    return reply.choices[0].message.content


def stalled_stream(node, pid):
    """An answer that the first slice has accepted, and that waits for the frozen worker `pid`."""
    os.kill(pid, signal.SIGSTOP)
    return node.client().chat.completions.create(**QUESTION, stream=True)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def proxy():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def node(tmp_path_factory, proxy):
    base = tmp_path_factory.mktemp("host")
    home, temporary, hostile = base / "home", base / ("t" * 150), base / "hostile"
    for folder in (home, temporary, hostile):
        folder.mkdir()
    for module in ("torch", "safetensors", "baton_worker"):
        (hostile / f"{module}.py").write_text("raise SystemExit('the host has its own')")
    address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    environment = {
        **{name: address for lower in PROXY_VARIABLES for name in (lower, lower.upper())},
        "no_proxy": "127.0.0.0/8",
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "PYTHONPATH": str(hostile),
        "CONDA_PREFIX": str(hostile),
        "HF_TOKEN": "secret",
    }
    node = Node(base / "état 100%25 ?#'".ljust(150, "s"), environment=environment)
    with node.running(save_model("llama", base / "tiny"), "--slices", 2, "--context", 128, "--parallel", 2):
        yield node


@pytest.fixture(scope="module")
def expected(node):
    return answer(node)


def test_a_node_prints_its_plan_and_its_url_and_reports_its_slices(node, expected):
    assert "tiny: 2 slices, context 128, parallel 2" in node.output
    assert f"tiny is ready at {node.url}/v1" in node.output
    status = node.json("status")
    assert (status["url"], [(each["name"], each["state"]) for each in status["nodes"]]) == (
        node.url,
        [(default_name(), "alive")],
    )
    (deployment,) = status["deployments"]
    assert (deployment["state"], deployment["context"], deployment["parallel"]) == ("ready", 128, 2)
    planned = node.json("plan", "tiny", "--slices", 2, "--context", 128, "--parallel", 2)["slices"]
    assert [part["layers"] for part in planned] == [[0, 2], [2, 4]]
    for part, plan in zip(deployment["slices"], planned, strict=True):
        assert plan.items() <= part.items()
        assert part["compute"]
        assert part["steps"] > 1


def test_workers_are_children_that_know_nothing_of_the_host(node):
    for worker in map(psutil.Process, node.pids()):
        assert (worker.ppid(), os.getsid(worker.pid)) == (node.process.pid, worker.pid)
        assert Path(worker.cwd()).stat().st_mode & 0o777 == 0o700
        variables = worker.environ()
        variables.pop("LD_LIBRARY_PATH", None)
        for name in ("HOME", "TMPDIR", "NUMBA_CACHE_DIR"):
            assert Path(variables.pop(name)).is_relative_to(node.state)
        assert variables == {
            "HF_HUB_OFFLINE": "1",
            "TRANSFORMERS_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "LC_ALL": "C.UTF-8",
            "PATH": os.defpath,
        }


def test_the_proxy_sees_nothing_and_the_home_stays_empty(node, expected, proxy):
    assert node.run("chat", "tiny", "Hello").returncode == 0
    assert select.select([proxy], [], [], 0)[0] == []
    assert list(Path(node.environment["HOME"]).iterdir()) == []


def test_a_killed_worker_is_replaced_and_explained_and_the_stream_goes_on(node, expected):
    first, second = node.pids()
    stream = stalled_stream(node, second)
    os.kill(second, signal.SIGILL)
    os.kill(second, signal.SIGCONT)

    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected
    assert node.pids()[0] == first
    assert "layers 2-3 of tiny was killed by SIGILL (an illegal instruction" in node.run("status").stdout


def test_orders_that_are_refused_or_change_nothing_leave_the_workers_alone(node, expected):
    pids = node.pids()
    assert node.run("deploy", "tiny", "--slices", 2, "--context", 128, "--parallel", 2).stdout == "tiny is ready.\n"
    assert "--slices 5 is not possible" in node.refusal("deploy", "tiny", "--slices", 5)
    assert "undeploy" in node.refusal("remove", "tiny")
    assert (node.pids(), answer(node)) == (pids, expected)


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]
    mounted = subprocess.run(mount, capture_output=True, text=True, check=False)
    if mounted.returncode:
        pytest.skip(f"mounting is not allowed here: {mounted.stderr}")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_refuses_changes_but_serving_and_restarts_go_on(small_disk, node, expected):
    cramped = Node(small_disk)
    shutil.copytree(node.state / "models/tiny", small_disk / "models/tiny")
    store_model(StateFolder(small_disk), "alpha")
    with cramped.running("tiny"):
        with pytest.raises(OSError, match="No space left"):
            (small_disk / "filler").write_bytes(bytes(2**22))

        assert "disk is full" in cramped.refusal("deploy", "alpha")
        assert "disk is full" in cramped.refusal("undeploy", "tiny")
        os.kill(cramped.pids()[0], signal.SIGKILL)

        wait_for(lambda: cramped.deployment()["slices"][0]["restarts"] and cramped.deployment()["state"] == "ready")
        assert answer(cramped) == expected

    with pytest.raises(OSError, match="No space left"):
        (small_disk / "more filler").write_bytes(bytes(2**22))
    with cramped.running("tiny"):
        assert answer(cramped) == expected


def test_no_worker_outlives_a_killed_agent_and_the_next_one_resumes_and_stops_cleanly(node, expected, tmp_path):
    victim = Node(tmp_path)
    shutil.copytree(node.state / "models/tiny", tmp_path / "models/tiny")
    with victim.running():
        victim.run("deploy", "tiny", "--slices", 2, "--context", 64)
        key, pids = victim.key, victim.pids()
        os.kill(pids[0], signal.SIGSTOP)
        victim.process.kill()
        wait_for(lambda: all(map(is_gone, pids)))
    assert "No node is running" in victim.refusal("status")

    with victim.running(ready=False):
        assert httpx.get(f"{victim.url}/health", trust_env=False).status_code == 200
        assert victim.deployment()["state"] == "loading"
        wait_for(lambda: victim.deployment()["state"] == "ready")
        assert (victim.key, victim.deployment()["context"], answer(victim)) == (key, 64, expected)
        pids = victim.pids()
        stream = stalled_stream(victim, pids[1])

        victim.process.terminate()
        wait_for(lambda: "Stopping." in victim.output)
        victim.process.terminate()

        with pytest.raises(openai.APIError, match="The node is stopping"):
            list(stream)
        assert victim.process.wait(60) == 0
        assert all(map(is_gone, pids))
        assert "Traceback" not in victim.output
    assert list(StateFolder(tmp_path).workers.iterdir()) == []
